//! The command that starts each process.

use std::process::Command;

use berth_runtime::http::{is_remote_plain_http, parse_server};

use crate::dir::DataDir;
use crate::names::{AGENT, GATEWAY, NATS, POSTGRES};
use crate::nats;
use crate::plan::{Instance, Plan};
use crate::postgres::Postgres;
use crate::state::State;

/// Everything that the processes' commands are made from.
pub struct Launcher<'a> {
    dir: &'a DataDir,
    plan: &'a Plan,
    state: State,
    postgres: Postgres,
}

#[derive(Clone, Copy)]
pub enum Component<'a> {
    Postgres,
    Nats,
    Service(&'a Instance),
}

impl<'a> Component<'a> {
    pub fn all_of(plan: &'a Plan) -> Vec<Self> {
        let services = plan.instances.iter().map(Self::Service);
        [Self::Postgres, Self::Nats].into_iter().chain(services).collect()
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Postgres => POSTGRES,
            Self::Nats => NATS,
            Self::Service(instance) => &instance.name,
        }
    }
}

impl<'a> Launcher<'a> {
    /// Chooses the ports, creates the database if there is none, and writes the env file.
    pub fn prepare(dir: &'a DataDir, plan: &'a Plan) -> anyhow::Result<Self> {
        let state = State::prepare(dir, plan.listen)?;
        let postgres = Postgres::prepare(&plan.postgres_bin, dir, &state)?;
        let mut variables = vec![
            ("BERTH_SERVER", state.server()),
            ("BERTH_TOKEN", state.token.clone()),
            ("BERTH_DATABASE_URL", state.database_url()),
            ("BERTH_NATS_URL", state.nats_url()),
        ];
        if is_remote_plain_http(&parse_server(&state.server())?) {
            variables.push(("BERTH_ALLOW_PLAIN_HTTP", "true".to_owned()));
        }
        dir.write_env(&variables)?;
        Ok(Self { dir, plan, state, postgres })
    }

    pub fn command(&self, component: Component) -> anyhow::Result<Command> {
        match component {
            Component::Postgres => {
                Ok(self.postgres.command(&self.state, self.plan.instances.len()))
            }
            Component::Nats => nats::command(&self.plan.nats_server, self.dir, &self.state),
            Component::Service(instance) => Ok(self.service_command(instance)),
        }
    }

    fn service_command(&self, instance: &Instance) -> Command {
        let Self { plan, state, .. } = self;
        let mut command = Command::new(&plan.program);
        command
            .args(["serve", instance.service])
            .env("BERTH_INSTANCE", &instance.name)
            .env("BERTH_MONITOR_LISTEN", plan.monitor_listen.to_string())
            .env("BERTH_GATEWAY_DIR", &plan.gateway_dir)
            .env_remove("OTEL_SERVICE_NAME")
            .env_remove("BERTH_TOKEN");
        plan.options.pass_files_to(&mut command);
        if instance.service == AGENT {
            self.configure_agent(&mut command);
            return command;
        }
        command
            .env("BERTH_DATABASE_URL", state.database_url())
            .env("BERTH_NATS_URL", state.nats_url());
        if instance.service == GATEWAY {
            command
                .env("BERTH_LISTEN", state.gateway.to_string())
                .env("BERTH_ADMIN_TOKEN", &state.token);
            if let Some(node) = &plan.local_node {
                command
                    .env("BERTH_LOCAL_NODE", node)
                    .env("BERTH_LOCAL_NODE_TOKEN", &state.node_token);
            }
        }
        command
    }

    /// The agent reaches only the gateway, and only with its node's token.
    fn configure_agent(&self, command: &mut Command) {
        command
            .env("BERTH_STATE_DIR", self.dir.agent_dir())
            .env("BERTH_SERVER", self.state.server())
            .env("BERTH_TOKEN", &self.state.node_token)
            .env_remove("BERTH_DATABASE_URL")
            .env_remove("BERTH_NATS_URL");
        if let Some(plugin_dir) = &self.plan.plugin_dir {
            command.env("BERTH_PLUGIN_DIR", plugin_dir);
        }
        if let Some(cards) = &self.plan.options.fake_gpus {
            command.env("BERTH_FAKE_GPUS", cards);
        }
    }
}
