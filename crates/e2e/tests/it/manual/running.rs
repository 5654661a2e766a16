//! "Running your work", as a Unix account and a token with no special rights, on two nodes.

use std::path::PathBuf;
use std::process::Command;

use crate::support::accounts::Accounts;
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::objects::priority_class;
use crate::support::reader::{blocks, filled};
use crate::support::terminal::{CTRL_C, Terminal};
use crate::support::tools::{self, project_file};
use crate::support::{CommandOutput, assert_mentions, berth_binary, eventually_every, http, run};

const PAGE: &str = "docs/running.md";
const LOGIN: &str = "researcher";

struct Researcher {
    accounts: Accounts,
    home: PathBuf,
    path: String,
}

impl Researcher {
    fn command(&self, script: &str) -> Command {
        let mut env = Command::new("env");
        env.args([
            "-i",
            &format!("HOME={}", self.home.display()),
            &format!("PATH={}", self.path),
            "TERM=dumb",
            "OMP_NUM_THREADS=1",
        ]);
        env.arg(format!("PYTHONPATH={}", self.home.join("packages").display()));
        env.args([
            "bash",
            "-euo",
            "pipefail",
            "-c",
            &format!("mkdir -p ~/project; cd ~/project\n{script}"),
        ]);
        self.accounts.run_as(LOGIN, &env)
    }

    #[track_caller]
    fn follow(&self, script: &str) -> CommandOutput {
        run(&mut self.command(script), "").ok()
    }

    /// Gives what `script` prints, once that has `text` `count` times.
    #[track_caller]
    fn until_printed(&self, script: &str, text: &str, count: usize) -> String {
        eventually_every(
            std::time::Duration::from_millis(500),
            &format!("`{script}` prints {text:?}"),
            || {
                Some(run(&mut self.command(script), "").stdout)
                    .filter(|output| output.matches(text).count() >= count)
            },
        )
    }

    /// `script` prints the output of every run of a job that has been stopped once.
    #[track_caller]
    fn assert_resumes(&self, script: &str) {
        let output =
            self.until_printed(&format!("{script} | grep -v 'step 0$'"), "starting at step", 1);
        let (before, after) = output.split_once("starting at step ").unwrap();
        let saved = before.rsplit_once("saved step ").unwrap().1;
        assert_eq!(saved.lines().next(), after.lines().next(), "{output}");
    }
}

#[test]
fn a_researchers_week() {
    let programs = tools::find("ssh").and(tools::find("rsync")).and(tools::researchers_programs());
    let Some((accounts, programs)) = Accounts::new().zip(programs) else { return };
    let [
        join,
        train,
        secret,
        apart,
        shells,
        ssh,
        notebook,
        two_nodes,
        preempt,
        time_limit,
        sweep,
        pipeline,
        cancel,
        waits,
        died,
        usage,
        dashboard,
        drained,
    ] = blocks(PAGE);
    let home = accounts.add(LOGIN, 3201);
    accounts.add("colleague", 3202);
    let cluster = Cluster::start();
    let _agents = ["gpu-1", "gpu-2"].map(|name| {
        let mut agent = Agent::new(&cluster, name, "--fake-gpus 2xA100");
        agent.wrap(&accounts.wrapper());
        agent.start();
        agent
    });
    cluster.apply(&[priority_class("urgent", 100)]);
    let [token, colleague] = [LOGIN, "colleague"]
        .map(|name| cluster.token(&format!("{name} --role user --user {name} -n team")));
    tools::install_python_package(&programs, &home.join("packages"));
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        berth_binary().parent().unwrap().display(),
        programs.display()
    );
    let me = Researcher { accounts, home, path };
    me.follow(&format!(
        "cp {} .; echo {token} >token; echo hf_12345 >hf-token.txt; echo '*.pt' >.gitignore",
        project_file("examples/research/train.py").display()
    ));

    let address = cluster.run("address").ok().stdout;
    let join =
        filled(&join, &[("berth login https://ADDRESS:7443 --ca CERTIFICATE", address.trim())]);
    assert_mentions(&me.follow(&join).stdout, &["gpu-1", "gpu-2"]);
    assert_eq!(me.follow(&train).stdout, "starting at step 0\nsaved step 100\n".repeat(2));
    assert_eq!(
        me.follow("stat -c %U model.pt ~/uploaded.pt").stdout,
        format!("{LOGIN}\n").repeat(2)
    );
    assert_mentions(&me.follow(&secret).stdout, &["it has 8 characters"]);

    me.follow(&apart);
    for attempt in ["exec mine -- true", "cancel mine"] {
        cluster.run_as(&colleague, attempt, &[]).refused(&["mine"]);
    }
    let prying = cluster.run_script_as(&colleague, "", &format!("ls {}", me.home.display()));
    assert_mentions(&prying.stderr, &["Permission denied"]);

    for line in shells.lines() {
        let mut terminal = Terminal::start(&me.command(line));
        terminal.ask(
            "echo $(id -un)-$CUDA_VISIBLE_DEVICES-$(basename $PWD)",
            &format!("{LOGIN}-0-project"),
        );
        terminal.press("exit\r");
        assert_eq!(terminal.exit_code(), Some(0));
    }
    assert_mentions(&me.follow(&ssh).stdout, &["on gpu-"]);
    me.follow("scp -q mine.berth:model.pt secure.pt; for copy in synced copied secure; do cmp model.pt $copy.pt; done");
    assert_a_kernel_answers(&me, &notebook, &cluster, &colleague);

    me.follow(&two_nodes);
    me.until_printed("berth logs big", "starting at step 0", 2);
    let pods = me.follow("berth report big -o json").json()["pods"].take();
    assert_ne!(pods[0]["node"], pods[1]["node"]);
    me.follow(&preempt);
    me.assert_resumes("berth logs big-0 --all-runs");
    me.follow("berth cancel big");
    me.follow(&filled(&time_limit, &[("4h", "20s"), ("@300", "@5")]));
    me.assert_resumes("cat long.out");

    me.follow(&sweep);
    me.follow(&pipeline);
    assert_eq!(me.follow("berth logs notify").stdout, "30 results.txt\n");
    assert_mentions(&me.follow(&cancel).stdout, &["job/mine cancelled", "job/long cancelled"]);
    let page = std::fs::read_to_string(project_file(PAGE)).unwrap();
    let program = page.split_once("```python\n").unwrap().1.split_once("```").unwrap().0;
    let printed = run(&mut me.command("python -"), program).ok().stdout;
    assert_mentions(&printed, &["0 starting at step 100\nsaved step 200", "[0.2, 0.4, 0.6]"]);

    let waiting = me.follow(&waits);
    assert_mentions(
        &(waiting.stdout + &waiting.stderr),
        &["no node could hold it", "Pending", "never, as asked"],
    );
    assert_mentions(&me.follow(&died).stdout, &["SIGSEGV", "1024Mi"]);
    assert_mentions(&me.follow(&usage).stdout, &[LOGIN, "\nlr "]);
    assert_mentions(&me.follow(&dashboard).stdout, &["https://"]);
    assert_mentions(&cluster.request_as(&token, "GET /jobs", "").body, &["sweep", "Cancelled"]);
    run(cluster.command("drain gpu-2 --reason").arg("new fans"), "").ok();
    assert_mentions(&me.follow(&drained).stdout, &["new fans"]);
}

fn assert_a_kernel_answers(me: &Researcher, block: &str, cluster: &Cluster, colleague: &str) {
    let mut terminal = Terminal::start(&me.command(&format!("exec {block}")));
    terminal.until_it_shows("pod/");
    let name = terminal.until_it_shows(":");
    terminal.until_it_shows("http://");
    let link = format!("http://{}", terminal.until_it_shows("\r"));
    let cell = "import os; print(6 * 7, os.environ[\"BERTH_GPU_MILLI\"])";
    let script = format!(
        "python {} '{link}' '{cell}'",
        project_file("crates/e2e/tests/data/run_cell.py").display()
    );
    assert_eq!(me.follow(&script).stdout, "42 250\n");

    let (server, password) = link.split_once("/lab?token=").unwrap();
    assert_eq!(http::get(&format!("{server}/api/kernels")).unwrap().status, 403);
    for command in [format!("logs {name}"), format!("get pod {name} -o yaml")] {
        let seen = cluster.run_as(colleague, &command, &[]).ok();
        assert!(!(seen.stdout + &seen.stderr).contains(password));
    }
    let mut second = Terminal::start(&me.command(&format!("exec berth notebook --name {name}")));
    second.until_it_shows(password);
    for terminal in [&mut second, &mut terminal] {
        assert_eq!(
            me.follow("berth jobs --state running -o name").stdout,
            format!("mine\n{name}\n")
        );
        terminal.press(CTRL_C);
        assert_eq!(terminal.exit_code(), Some(0));
    }
    me.follow(&format!("berth wait {name} --for finished"));
}
