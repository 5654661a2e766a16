//! "Set up a lab", on two containers that run a real systemd, on a network of their own.

use std::process::Command;

use crate::support::reader::{blocks, filled};
use crate::support::{
    CommandOutput, assert_mentions, berth_binary, eventually, run, tools, without_settings,
};

/// Boots with cgroups of version 2 alone, as current distributions do.
const BOOT: &str = "mount -t cgroup2 none /sys/fs/cgroup && exec /lib/systemd/systemd";
/// Enough for systemd, and the numbers of the pretend cards. The host's devices and settings stay out of reach.
const PRIVILEGES: [&str; 7] = [
    "--cap-add=SYS_ADMIN",
    "--cap-add=NET_ADMIN",
    "--cgroupns=private",
    "--security-opt=apparmor=unconfined",
    "--device-cgroup-rule=c 120:* rwm",
    "--tmpfs=/run",
    "--env=container=docker",
];
const WITHOUT_GPU: [(&str, &str); 1] = [("# With no GPU: ", "")];

fn docker(arguments: &[&str]) -> CommandOutput {
    run(Command::new("docker").args(arguments), "")
}

struct Lab {
    network: String,
}

impl Lab {
    fn start(package: &str) -> Self {
        let lab = Self { network: format!("berth-lab-{}", std::process::id()) };
        docker(&["network", "create", "--internal", &lab.network]).ok();
        for machine in ["head", "gpu-2"] {
            let name = lab.container(machine);
            let start = ["run", "--detach", "--name", &name, "--hostname", machine];
            let network = ["--network", &lab.network, "--network-alias", machine];
            docker(
                &[&start[..], &network, &PRIVILEGES, &["berth-stand-in-debian", "sh", "-c", BOOT]]
                    .concat(),
            )
            .ok();
            docker(&["cp", package, &format!("{name}:/root/")]).ok();
            eventually("systemd has booted", || {
                let state = lab.shell(machine, "root", "systemctl is-system-running --wait").stdout;
                ["running", "degraded"].contains(&state.trim()).then_some(())
            });
        }
        lab
    }

    fn container(&self, machine: &str) -> String {
        format!("{}-{machine}", self.network)
    }

    /// Runs `script` in the account's home, and stops at the first command that fails.
    fn shell(&self, machine: &str, account: &str, script: &str) -> CommandOutput {
        let script = format!("cd\n{script}");
        let bash = ["timeout", "120", "bash", "-euo", "pipefail", "-c", &script];
        docker(&[&["exec", "--user", account, &self.container(machine)], &bash[..]].concat())
    }

    #[track_caller]
    fn follow(&self, machine: &str, account: &str, script: &str) -> String {
        self.shell(machine, account, script).ok().stdout
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for machine in ["head", "gpu-2"] {
            if std::thread::panicking() {
                let log = self.shell(machine, "root", "journalctl --no-pager -n 40").stdout;
                eprintln!("--- {machine}\n{log}");
            }
            docker(&["rm", "--force", &self.container(machine)]);
        }
        docker(&["network", "rm", &self.network]);
    }
}

fn build_package() -> String {
    let mut script = Command::new(tools::project_file("scripts/package"));
    let output = run(without_settings(&mut script).arg(berth_binary()), "").ok().stdout;
    output.lines().find(|path| path.ends_with(".deb")).unwrap().to_owned()
}

#[test]
fn from_two_bare_machines_to_three_people_in_two_teams() {
    let Some(_) = tools::stand_ins() else { return };
    let [install, start, join, teams, work, token, log_in] = blocks("docs/lab.md");
    let lab = Lab::start(&build_package());
    for machine in ["head", "gpu-2"] {
        lab.follow(machine, "root", &install);
    }
    lab.follow("head", "root", &filled(&start, &WITHOUT_GPU));
    let variables = lab.follow("head", "root", "cat gpu-2.env");
    lab.follow("gpu-2", "root", &format!("cat >gpu-2.env <<'END'\n{variables}END"));
    lab.follow("gpu-2", "root", &filled(&join, &WITHOUT_GPU));
    assert_mentions(&lab.follow("head", "root", &teams), &["vision", "speech"]);
    eventually("both are nodes", || {
        (lab.follow("head", "root", "berth get nodes").matches(" Ready").count() == 2).then_some(())
    });

    for (person, team) in [("vision-1", "vision"), ("vision-2", "vision"), ("speech-1", "speech")] {
        let output = lab.follow("head", person, &work);
        assert_mentions(&output, &[&format!("({person})"), "head", "gpu-2", team]);
        assert_eq!(lab.follow("head", person, "stat -c %U result.txt").trim(), person);
    }
    lab.shell("head", "speech-1", "berth run -q vision -- true").refused(&["may not use"]);
    lab.shell("head", "vision-2", "berth get pods -n user-vision-1").refused(&["no access"]);

    let handed = lab.follow("head", "root", &token);
    let address = handed.lines().find(|line| line.starts_with("berth login")).unwrap();
    let secret = lab.follow("head", "root", "cat speech-1.token");
    lab.follow("gpu-2", "speech-1", &format!("echo {} >speech-1.token", secret.trim()));
    let (_, rest) = log_in.split_once("CERTIFICATE").unwrap();
    assert_mentions(&lab.follow("gpu-2", "speech-1", &format!("{address}{rest}")), &["speech-1"]);

    assert_pods_are_fenced_in_scopes_that_outlive_the_units(&lab);
    assert_each_service_runs_in_a_unit_of_its_own(&lab);
}

fn assert_pods_are_fenced_in_scopes_that_outlive_the_units(lab: &Lab) {
    let script = r#"until [ -e go ]; do sleep 0.1; done; grep ^0:: /proc/self/cgroup; cat $BERTH_FAKE_GPU_DIR/* 2>&1 | grep -c permitted"#;
    let submit = format!("berth run --detach --name long --node head --gpus 1 -- sh -c '{script}'");
    lab.follow("head", "vision-1", &format!("{submit}; berth wait pod long"));
    eventually("it has started", || {
        lab.follow("head", "vision-1", "berth get pod long -o json").find("startedAt")
    });
    lab.follow("head", "root", "systemctl daemon-reload; systemctl restart berth berth-agent");
    let output = lab.follow("head", "vision-1", "touch go; berth logs -f long");
    assert_mentions(&output, &["/berth.slice/berth-pod-", "\n1\n"]);
    let pod = lab.follow("head", "vision-1", "berth get pod long -o json");
    assert!(!pod.contains("berth.dev/preemptions"), "{pod}");
}

/// The services use the Postgres and NATS that Debian's packages have started.
fn assert_each_service_runs_in_a_unit_of_its_own(lab: &Lab) {
    let script = r#"
        runuser -u postgres -- psql -qc "CREATE USER berth PASSWORD 'password'" -c 'CREATE DATABASE berth OWNER berth'
        echo 'database_url = "postgres://berth:password@127.0.0.1/berth"
              nats_url = "nats://127.0.0.1:4222"
              admin_token = "a-token-for-this-test"' >>/etc/berth/berth.toml
        systemctl start berth@{gateway,pod-assignment,queue-binding,allocator,device-registry}"#;
    lab.follow("gpu-2", "root", script);
    let place = "berth example | berth apply -f - && berth wait pods --all -n serving";
    eventually("they place the example", || {
        (lab.shell("gpu-2", "root", place).code == Some(0)).then_some(())
    });
}
