//! `exec`, `run -i -t`, `attach`, `port-forward`, `cp` and `ssh`.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use berth_api::streams::Control;
use berth_client::Client;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;

use super::{report, until_state};
use crate::node::containers::{IMAGE, has_image};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::{Cluster, Spawned};
use crate::support::network::Network;
use crate::support::terminal::{CTRL_C, Terminal};
use crate::support::{CommandOutput, assert_mentions, eventually, http, run, tools};

/// A server on the loopback port `$PORT`, which says "ready" and sends back all that it gets.
const ECHO_SERVER: &str = r#"exec perl -e '
    socket(S, 2, 1, 0); bind(S, pack("SnC4x8", 2, $ENV{PORT}, 127, 0, 0, 1)) or die; listen(S, 9); $| = 1; print "ready\n";
    while (accept(C, S)) { unless (fork) { syswrite(C, $_) while sysread(C, $_, 65536); exit } close(C) }'"#;

fn noise(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    rand_chacha::ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut bytes);
    bytes
}

/// A running pod named `server`.
struct Server<'a> {
    cluster: &'a Cluster,
    /// Those of `berth run` that choose between a process and a container.
    flags: &'a str,
    port: u16,
    /// The pod may write in it.
    folder: String,
}

impl<'a> Server<'a> {
    fn start(cluster: &'a Cluster, flags: &'a str, folder: &str) -> Self {
        let port = tools::free_port();
        let mut command = cluster.script(
            &format!("{flags} --detach --name server --grace 1s --env PORT={port} --env HIDDEN"),
            ECHO_SERVER,
        );
        run(command.env("HIDDEN", "from the caller"), "").ok();
        eventually("it listens", || cluster.run("logs server").stdout.find("ready"));
        Self { cluster, flags, port, folder: folder.to_owned() }
    }

    fn command(&self, flags: &str, script: &str) -> Command {
        let mut command = self.cluster.command("exec server");
        command.args(flags.split_whitespace()).args(["--", "sh", "-c", script]);
        command
    }

    fn exec(&self, script: &str) -> CommandOutput {
        run(&mut self.command("", script), "")
    }

    fn forward(&self) -> (Terminal, String) {
        let terminal =
            Terminal::start(&self.cluster.command(&format!("port-forward server 0:{}", self.port)));
        terminal.until_it_shows("Forwarding from ");
        let address = terminal.until_it_shows(" ");
        (terminal, address)
    }

    fn assert_all_streams_work(&self) {
        self.assert_exec_works();
        self.assert_terminals_work();
        self.assert_forwarding_works();
        self.assert_copying_works();
        self.assert_ssh_works();
    }

    fn assert_exec_works(&self) {
        let output = self.exec("echo $HIDDEN; echo trouble >&2; cat; exit 7");
        assert_eq!(
            (output.code, &*output.stdout, &*output.stderr),
            (Some(7), "from the caller\n", "trouble\n")
        );
        let input = "many lines\n".repeat(500_000);
        assert!(run(&mut self.command("-i", "cat"), &input).ok().stdout == input);
        assert_ne!(self.cluster.run("exec server -- /no/such/program").code, Some(0));
        let piped =
            run(&mut self.cluster.script(&format!("{} -i", self.flags), "wc -l; exit 3"), &input);
        assert_eq!((piped.code, piped.stdout.trim()), (Some(3), "500000"), "{piped:?}");

        let mut interrupted = Terminal::start(
            &self.command("", "trap 'exit 9' INT; echo waiting; while :; do sleep 0.1; done"),
        );
        interrupted.until_it_shows("waiting");
        interrupted.press(CTRL_C);
        assert_eq!(interrupted.exit_code(), Some(9));
    }

    fn assert_terminals_work(&self) {
        for command in [
            self.command("-it", "exec sh"),
            self.cluster.script(&format!("{} -it", self.flags), "exec sh"),
        ] {
            let mut terminal = Terminal::start(&command);
            let until_size = |size: &str| {
                format!(
                    "until [ \"$(stty size)\" = '{size}' ]; do sleep 0.05; done; echo size$((1 + 1))"
                )
            };
            terminal.ask(&until_size("30 100"), "size2");
            terminal.resize(41, 132);
            terminal.ask(&until_size("41 132"), "size2");
            terminal.ask("perl -e 'print \"a\", \"sleep\\n\"; sleep 600'", "asleep");
            terminal.press(CTRL_C);
            terminal.until_it_shows("^C");
            terminal.ask("echo code$?", "code130");
            terminal.press("exit 5\r");
            assert_eq!(terminal.exit_code(), Some(5));
            assert!(!terminal.is_raw());
        }
    }

    fn assert_forwarding_works(&self) {
        let (_terminal, address) = self.forward();
        let sent = noise(8 << 20);
        // This one is never read, and so fills every buffer on its way.
        let stalled = TcpStream::connect(&address).unwrap();
        stalled.set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
        while (&stalled).write_all(&sent).is_ok() {}

        let connection = TcpStream::connect(&address).unwrap();
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (&connection)
                    .write_all(&sent)
                    .and_then(|()| connection.shutdown(Shutdown::Write))
                    .unwrap()
            });
            (&connection).read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }

    fn assert_copying_works(&self) {
        let here = SharedDir::new();
        let cp = |from: &str, to: &str| {
            run(self.cluster.command("cp --").args([from, to]).current_dir(here.path("")), "")
        };
        let remote = |name: &str| format!("server:{}/{name}", self.folder);
        let odd = "-it's $(a) *file";
        let content = noise(5 << 20);
        fs::create_dir_all(here.path("tree/deep")).unwrap();
        fs::write(here.path(odd), &content).unwrap();
        fs::set_permissions(here.path(odd), fs::Permissions::from_mode(0o755)).unwrap();
        here.write("tree/deep/leaf", "green");

        cp(odd, &remote("")).ok();
        cp(&remote(odd), "back").ok();
        assert!(fs::read(here.path("back")).unwrap() == content);
        assert_eq!(here.path("back").metadata().unwrap().permissions().mode() & 0o100, 0o100);
        cp("tree", &remote("")).ok();
        cp(&remote("tree"), "second").ok();
        assert_eq!(here.read("second/deep/leaf"), "green");

        std::os::unix::fs::symlink("target", here.path("link")).unwrap();
        cp(&remote("tree/deep/leaf"), "link").ok();
        assert_eq!(here.read("target"), "green");
        self.exec(&format!("perl -e 'symlink \"target\", \"{}/link\"'", self.folder)).ok();
        cp("target", &remote("link")).ok();
        assert_eq!(self.exec(&format!("cat {}/target", self.folder)).ok().stdout, "green");

        cp(&remote("missing"), "back").refused(&["missing", "No such file"]);
        assert!(fs::read(here.path("back")).unwrap() == content);
        cp(odd, &remote("no/folder")).refused(&["no/folder"]);
    }

    fn assert_ssh_works(&self) {
        let Some(ssh) = tools::find("ssh") else { return };
        let here = SharedDir::new();
        here.write("config", &self.cluster.run("ssh-config").ok().stdout);
        let ssh = |arguments: &[&str]| {
            let mut command = Command::new(&ssh);
            command
                .arg("-F")
                .arg(here.path("config"))
                .args(arguments)
                .env("BERTH_TOKEN", self.cluster.admin());
            command
        };
        let output =
            run(&mut ssh(&["server.default.berth", "echo $HIDDEN; echo trouble >&2; exit 7"]), "");
        assert_eq!(
            (output.code, &*output.stdout, &*output.stderr),
            (Some(7), "from the caller\n", "trouble\n")
        );
        let input = "many lines\n".repeat(3_000_000);
        assert!(run(&mut ssh(&["server.berth", "cat"]), &input).ok().stdout == input);
        let forwarded = run(
            &mut ssh(&["-W", &format!("localhost:{}", self.port), "server.berth"]),
            "there and back",
        );
        assert_eq!(forwarded.ok().stdout, "there and back");
        assert_mentions(&run(&mut ssh(&["nobody.berth", "true"]), "").stderr, &["was not found"]);

        let mut terminal = Terminal::start(&ssh(&["server.berth"]));
        terminal.ask("stty size", "30 100");
        terminal.press("exit 4\r");
        assert_eq!(terminal.exit_code(), Some(4));
    }
}

#[test]
fn all_streams_reach_a_container() {
    if !has_image() || !tools::is_root("enter a container's network") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    let flags = format!("--image {IMAGE}");
    Server::start(&cluster, &flags, "/").assert_all_streams_work();
}

#[test]
fn all_streams_cross_two_gateways_to_a_node_that_takes_no_connection_and_a_killed_gateway_harms_no_job()
 {
    let Some(network) = tools::find("nft").and_then(|_| Network::make()) else { return };
    let refusing = "table inet test { chain input { type filter hook input priority 0; iif lo accept; ct state new drop; }; }";
    run(Command::new("nsenter").args([&network.entering(0), "nft", refusing]), "").ok();
    let cluster = Cluster::start();
    let address = format!("{}.9:{}", network.prefix, tools::free_port());
    let start_gateway = || {
        let gateway = cluster
            .spawn(&format!("serve gateway --listen {address} --allow-plain-http=true"), "second");
        eventually("it is ready", || {
            http::get(&format!("http://{address}/readyz")).filter(|reply| reply.status == 200)
        });
        gateway
    };
    let mut nodes_gateway = start_gateway();
    let mut agent = Agent::new(&cluster, "n1", "--allow-plain-http=true");
    agent.command().env("BERTH_SERVER", format!("http://{address}"));
    agent.wrap(&["nsenter", &network.entering(0)]);
    agent.start();
    let shared = SharedDir::new();
    let server = Server::start(&cluster, "", shared.path("").to_str().unwrap());
    server.assert_all_streams_work();

    for (name, kills_nodes_gateway) in [("first", true), ("second", false)] {
        let mut shell = Terminal::start(&cluster.script(&format!("-it --name {name}"), "exec sh"));
        shell.ask("kept=42; echo set$kept", "set42");
        let mut exec = Terminal::start(&server.command("", "echo waiting; sleep 600"));
        exec.until_it_shows("waiting");
        let (forwarding, local) = server.forward();
        let mut connection = TcpStream::connect(local).unwrap();
        connection.write_all(b"x").and_then(|()| connection.read_exact(&mut [0])).unwrap();

        if kills_nodes_gateway {
            drop(nodes_gateway);
            nodes_gateway = start_gateway();
        } else {
            cluster.signal("gateway", Signal::KILL);
        }
        shell.until_it_shows(&format!("berth attach {name}"));
        for terminal in [&shell, &exec, &forwarding] {
            terminal.until_it_shows("the job itself is not affected");
        }
        assert_eq!(
            (shell.exit_code(), exec.exit_code(), shell.is_raw()),
            (Some(1), Some(1), false)
        );

        eventually("streams work again", || (server.exec("true").code == Some(0)).then_some(()));
        let mut shell = Terminal::start(&cluster.command(&format!("attach {name}")));
        shell.ask("echo still$kept", "still42");
        shell.press("exit\r");
        assert_eq!(shell.exit_code(), Some(0));
    }
    let pod = &report(&cluster, "server")["pods"][0];
    assert_eq!((&pod["state"], &pod["runs"]), (&"Running".into(), &1.into()));
}

#[test]
fn only_its_submitter_enters_a_pod_and_gets_no_more_than_the_pod_has() {
    if !tools::is_root("fence a process") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 4xA100");
    let [owner, teammate] =
        ["owner", "teammate"].map(|name| cluster.token(&format!("{name} --role user -n default")));
    let viewer = cluster.token("viewer --role viewer");
    let facts = format!(
        "id; cat /proc/self/cgroup; ulimit -a; echo $CUDA_VISIBLE_DEVICES $BERTH_GPU_MEMORY_MIB $LD_PRELOAD; {}",
        crate::isolation::TRY_CARDS
    );
    cluster
        .run_script_as(
            &owner,
            "-d --name p --gpus 0.5 --memory 100Mi --grace 1s",
            &format!("{facts}; exec sleep 600"),
        )
        .ok();
    let of_pod = eventually("it has printed", || {
        Some(cluster.run("logs p").stdout).filter(|text| text.contains("fenced"))
    });
    let exec = |token: &str, script: &str| {
        let mut command = cluster.command("exec p -- sh -c");
        command.arg(script).env("BERTH_TOKEN", token);
        command
    };
    for token in [&owner, &cluster.admin()] {
        assert_eq!(run(&mut exec(token, &facts), "").ok().stdout, of_pod);
    }
    run(&mut exec(&teammate, "true"), "").refused(&["only its submitter"]);
    run(&mut exec(&viewer, "true"), "").refused(&["may not"]);
    cluster.run_as(&teammate, "port-forward p 0:80", &[]).refused(&["only its submitter"]);
    assert_mentions(&cluster.run("get changes").ok().stdout, &["entered"]);

    let client =
        Client::new(&cluster.variable("BERTH_SERVER"), &owner, &Default::default()).unwrap();
    let of_another = TcpListener::bind("127.0.0.1:0").unwrap();
    let request = Control::Connect { port: of_another.local_addr().unwrap().port() };
    let refusal =
        cluster.runtime.block_on(client.open_stream("default", "p", &request)).err().unwrap();
    assert_mentions(&refusal.to_string(), &["nothing of its own listens"]);

    let mut open = Terminal::start(&exec(&owner, "echo waiting; sleep 600"));
    open.until_it_shows("waiting");
    let request = Control::Exec { container: None, command: vec!["cat".into()], terminal: None };
    let mut streams = Vec::new();
    let refusal = loop {
        match cluster.runtime.block_on(client.open_stream("default", "p", &request)) {
            Ok(stream) if streams.len() < 128 => streams.push(stream),
            past_the_limit => break past_the_limit.err().unwrap(),
        }
    };
    assert_mentions(&refusal.to_string(), &["128 streams"]);
    drop(streams);
    run(&mut exec(&cluster.admin(), "true"), "").ok();
    cluster.run("token revoke owner").ok();
    assert_eq!(open.exit_code(), Some(1));

    let _lingering =
        Spawned(exec(&cluster.admin(), "sleep 600").stderr(Stdio::null()).spawn().unwrap());
    cluster.run("cancel p").ok();
    until_state(&cluster, "p", "Cancelled");
    cluster.run("exec p -- true").refused(&["not running", "cancelled"]);
}
