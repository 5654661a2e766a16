//! `docker-compose.yml`, with stand-ins for its images.

use std::process::Command;

use serde_json::Value;

use crate::support::collector::{WHOLE_TRACE, paths_in_jaeger, trace_id_in};
use crate::support::objects::*;
use crate::support::reader::{Reader, blocks, filled};
use crate::support::recount::recount;
use crate::support::trace::{self, Mix};
use crate::support::{CommandOutput, assert_mentions, berth, eventually, run, tools};

struct Stack {
    project: String,
    reader: Reader,
    gateway: String,
    jaeger: String,
}

fn docker(arguments: &str) -> CommandOutput {
    run(Command::new("docker").args(arguments.split_whitespace()), "")
}

impl Stack {
    fn with_stand_ins() -> Option<Self> {
        let images = tools::stand_ins()?;
        let gateway = tools::free_port();
        let jaeger = tools::free_port();
        // Small batches, so that the faults land among the commits.
        let variables =
            format!("{images}GATEWAY_PORT={gateway}\nJAEGER_PORT={jaeger}\nBERTH_BATCH_SIZE=8");
        let mut reader = Reader::new();
        let project = format!("berthtest{}", std::process::id());
        let file = tools::project_file("docker-compose.yml").canonicalize().unwrap();
        let variables =
            format!("{variables}\nCOMPOSE_PROJECT_NAME={project}\nCOMPOSE_FILE={}", file.display());
        let variables = variables.lines().filter_map(|line| line.split_once('='));
        reader.variables.extend(variables.map(|(name, value)| (name.into(), value.into())));
        reader.variables.extend(std::env::vars().filter(|(name, _)| name.starts_with("DOCKER_")));
        Some(Self {
            project,
            reader,
            gateway: format!("http://127.0.0.1:{gateway}"),
            jaeger: format!("http://127.0.0.1:{jaeger}"),
        })
    }

    fn shell(&self, script: &str) -> CommandOutput {
        match which::which("docker-compose") {
            Ok(_) => self.reader.shell(script),
            Err(_) => self.reader.shell(&script.replace("docker-compose", "docker compose")),
        }
    }

    fn compose(&self, arguments: &str) -> CommandOutput {
        self.shell(&format!("docker-compose {arguments}"))
    }

    fn berth(&self, arguments: &str, input: &str) -> CommandOutput {
        let login = self.reader.path(".config");
        run(berth().args(arguments.split(' ')).env("XDG_CONFIG_HOME", login), input)
    }

    /// Runs a block of the docs, which signs in and leaves three allocators.
    fn follow(&self, block: &str) {
        self.shell(&filled(block, &[("http://127.0.0.1:7420", &self.gateway)])).ok();
        self.until_healthy();
    }

    fn containers(&self, service: &str) -> Vec<String> {
        let labels = format!(
            "--filter label=com.docker.compose.project={} --filter label=com.docker.compose.service={service}",
            self.project
        );
        docker(&format!("ps --quiet {labels}")).ok().stdout.lines().map(str::to_owned).collect()
    }

    fn until_healthy(&self) {
        let services = [
            "postgres",
            "nats",
            "jaeger",
            "gateway",
            "pod-assignment",
            "queue-binding",
            "device-registry",
            "allocator",
            "agent-1",
            "agent-2",
        ];
        let containers = services.map(|service| self.containers(service));
        assert_eq!(containers.each_ref().map(Vec::len), [1, 1, 1, 1, 1, 2, 1, 3, 1, 1]);
        let health = format!(
            "inspect --format {{{{.State.Health.Status}}}} {}",
            containers.concat().join(" ")
        );
        eventually("every container is healthy", || {
            docker(&health).ok().stdout.lines().all(|state| state == "healthy").then_some(())
        });
    }

    fn status(&self) -> Value {
        self.berth("status -o json", "").json()
    }

    fn pods(&self) -> Vec<Value> {
        self.berth("get pods -o json", "").items()
    }

    /// The leading instance, and its container, whose id is its host name.
    fn leader(&self) -> Option<(Value, String)> {
        let status = self.status();
        let leader = status["services"]
            .as_array()?
            .iter()
            .find(|service| service["instance"] == status["leader"])?;
        Some((status["leader"].clone(), leader["monitor"].as_str()?.split(':').next()?.to_owned()))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.compose("logs --no-color --tail 15").stdout);
        }
        self.compose("down --volumes --timeout 2");
    }
}

fn placements(pods: &[Value]) -> Vec<[&Value; 3]> {
    pods.iter()
        .map(|pod| {
            [
                &pod["metadata"]["uid"],
                &pod["spec"]["nodeName"],
                &pod["metadata"]["annotations"]["berth.dev/devices"],
            ]
        })
        .collect()
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn the_compose_stack_scales_survives_faults_and_keeps_its_data() {
    let Some(stack) = Stack::with_stand_ins() else { return };
    let [_, _, in_readme] = blocks("README.md");
    let [in_manual, _] = blocks("docs/deploy.md");
    stack.follow(&in_manual);
    let token = stack.compose("exec -T gateway cat /secrets/admin/token").ok().stdout;
    assert_eq!(stack.compose("exec -T gateway id -u").ok().stdout.trim(), "65532");
    for service in ["gateway", "jaeger", "postgres", "nats"] {
        let published = docker(&format!("port {}", stack.containers(service)[0])).ok().stdout;
        assert!(published.lines().all(|line| line.contains("-> 127.0.0.1:")), "{published}");
    }

    let hosts = stack.berth("run --name g --nodes 2 --gpus 4 -w / -- cat /etc/hostname", "").ok();
    assert_mentions(&hosts.stdout, &["agent-1\n", "agent-2\n"]);
    for node in ["agent-1", "agent-2"] {
        let read_token = format!("run --node {node} -w / -- cat /secrets/node/agent");
        stack.berth(&read_token, "").refused(&["Permission denied"]);
    }
    stack.berth("delete pods --all", "").ok();
    stack.berth("cordon agent-1 agent-2", "").ok();

    let first = lines(&[node("first", "cpu: 1"), pod("first", "cpu: 1")]);
    let id = trace_id_in(&stack.berth("apply -f -", &first).ok().stdout);
    eventually("the trace is in Jaeger", || {
        paths_in_jaeger(&stack.jaeger, &id).filter(|paths| *paths == WHOLE_TRACE)
    });
    stack.berth("delete -f -", &first).ok();

    let nodes = trace::nodes(1000);
    let pods = trace::pods(5000, Mix::Lab);
    stack.berth("apply -f -", &nodes).ok();
    let (deposed, cut_off) = eventually("one leads", || stack.leader());
    let victim = stack.containers("allocator").remove(0);
    let network = format!("{}_default", stack.project);
    stack.berth("apply -f -", &pods).ok();
    eventually("placement has begun", || (stack.status()["pods"]["running"] != 0).then_some(()));
    docker(&format!("kill {victim}")).ok();
    docker(&format!("network disconnect {network} {cut_off}")).ok();
    assert_ne!(stack.status()["pods"]["pending"], 0, "the faults came too late to test anything");
    let early = stack.pods();

    eventually("the standby leads", || stack.leader().filter(|(leader, _)| *leader != deposed));
    stack.compose("up --detach --no-build --no-deps --scale allocator=1 allocator").ok();
    docker(&format!("network connect {network} {cut_off}")).ok();
    stack.berth("wait pods --all --timeout 5m", "").ok();
    let placed = stack.pods();
    recount(&nodes, &pods, &placed);
    assert!(
        placements(&early)
            .into_iter()
            .zip(placements(&placed))
            .all(|(early, late)| early[1].is_null() || early == late)
    );
    stack.berth("audit", "").ok();

    let (_, successor) = eventually("one leads", || stack.leader());
    docker(&format!("stop {successor}")).ok();
    eventually("the one that was cut off can lead again", || {
        stack.leader().filter(|(leader, _)| *leader == deposed)
    });
    assert!(!stack.compose("logs --no-color").ok().stdout.contains(token.trim()));

    stack.compose("down").ok();
    stack.follow(&in_readme);
    assert_eq!(placements(&stack.pods()), placements(&placed));
    stack.berth("audit", "").ok();
}
