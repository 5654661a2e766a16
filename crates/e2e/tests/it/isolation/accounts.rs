//! Whom a plain process runs as.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::Value;

use super::{TRY_CARDS, only_open};
use crate::support::accounts::Accounts;
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{CommandOutput, assert_mentions, berth_binary, eventually, run, tools};

fn agent_with(accounts: &Accounts, cluster: &Cluster, flags: &str) -> Agent {
    let mut agent = Agent::new(cluster, "n1", flags);
    agent.wrap(&accounts.wrapper());
    agent.start();
    agent
}

struct Person {
    name: &'static str,
    token: String,
    uid: u32,
    project: PathBuf,
}

impl Person {
    fn run(&self, cluster: &Cluster, flags: &str, script: &str) -> CommandOutput {
        let mut command = cluster.script(&format!("-n {} {flags}", self.name), script);
        run(command.env("BERTH_TOKEN", &self.token).current_dir(&self.project), "")
    }

    /// Waits for the person's job to write `file`, and returns its text.
    fn read(&self, file: &str) -> String {
        eventually(&format!("{} has written {file}", self.name), || {
            let text = std::fs::read_to_string(self.project.join(file)).ok()?;
            text.strip_suffix('\n').map(str::to_owned)
        })
    }
}

fn uid_of(cluster: &Cluster, token: &str, namespace: &str) -> u32 {
    let output = cluster.run_script_as(token, &format!("-n {namespace}"), "id -u").ok().stdout;
    output.trim().parse().unwrap()
}

#[test]
fn each_job_writes_its_own_project_and_reaches_neither_anothers_work_nor_its_card() {
    let Some(accounts) = Accounts::new() else { return };
    let cluster = Cluster::start();
    let _agent = agent_with(&accounts, &cluster, "--fake-gpus 4xA100");
    let with_account = [("first", 61_001), ("second", 61_002)].map(|(name, uid)| Person {
        token: cluster.token(&format!("{name} --role user -n {name} --user {name}")),
        project: accounts.add(name, uid),
        name,
        uid,
    });
    let without = ["third", "fourth"].map(|name| {
        let token = cluster.token(&format!("{name} --role user -n {name}"));
        let uid = uid_of(&cluster, &token, name);
        Person { project: accounts.private_folder(name, uid), name, token, uid }
    });
    let people = Vec::from_iter(with_account.iter().chain(&without));

    let job = format!(
        "echo weights >model; {TRY_CARDS} >cards; echo $$ $PWD $POD_SCRATCH_DIR >job; exec sleep 600"
    );
    for person in &people {
        person.run(&cluster, &format!("--detach --name {} --gpus 1", person.name), &job).ok();
    }
    for person in &people {
        let opened = person.read("cards");
        let card = cluster.pods().devices(person.name).remove(0);
        assert_eq!(opened, only_open(&[card["id"].as_str().unwrap()]));
        assert_eq!(person.run(&cluster, "", TRY_CARDS).ok().stdout.trim(), only_open(&[]));
        assert_eq!(person.project.join("model").metadata().unwrap().uid(), person.uid);
    }

    // Where Yama is on, not even a person's own job may trace another of theirs.
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let may_trace_same_user = yama.map_or(true, |scope| scope.trim() == "0");
    let shared = SharedDir::new();
    shared.write("neighbour.py", include_str!("../../data/neighbour.py"));
    let program = shared.path("neighbour.py");
    for owner in &people {
        let script = format!("/usr/bin/python3 {} {}", program.display(), owner.read("job"));
        for neighbour in &people {
            let Value::Object(outcomes) = neighbour.run(&cluster, "", &script).json() else {
                panic!("the script prints an object")
            };
            assert_eq!(outcomes.len(), 6);
            for (attempt, outcome) in outcomes {
                let is_allowed =
                    neighbour.name == owner.name && (attempt != "trace it" || may_trace_same_user);
                let expected: &[&str] = if is_allowed { &["done"] } else { &["EACCES", "EPERM"] };
                assert!(
                    expected.contains(&outcome.as_str().unwrap()),
                    "{} against {}: {attempt}: {outcome}",
                    neighbour.name,
                    owner.name
                );
            }
        }
    }
}

#[test]
fn a_process_has_its_tokens_account_groups_and_home_whatever_its_manifest_says() {
    let Some(accounts) = Accounts::new() else { return };
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let home = accounts.add("first", 61_001);
    let others_home = accounts.add("second", 61_002);
    accounts.add_group("team", 61_100, "first");
    let _agent = agent_with(&accounts, &cluster, "");
    let token = cluster.token("first --role user -n default --user first");
    assert_eq!(
        cluster.run_script_as(&token, "", "echo $(id -u) $(id -Gn) $USER $HOME").ok().stdout,
        format!("61001 first team first {}\n", home.display())
    );

    let posing = shared.pod("posing", "", "true").spec("securityContext: {runAsUser: 61002}");
    cluster.run_as(&token, "apply -f -", &[posing]).ok();
    let failed = cluster.until_phase("posing", "Failed");
    assert_mentions(failed["status"]["message"].as_str().unwrap(), &["runAsUser", "first"]);

    let mut in_closed_folder = cluster.script("", "echo result >out.txt");
    let output = run(in_closed_folder.env("BERTH_TOKEN", &token).current_dir(&others_home), "");
    assert_eq!(output.code, Some(126));
    assert_mentions(&output.stderr, &["first cannot enter", others_home.to_str().unwrap()]);

    cluster.run("token create top --role user -n default --user root").refused(&["root"]);
    accounts.add("alias", 0);
    let alias = cluster.token("alias --role user -n default --user alias");
    assert_mentions(&cluster.run_script_as(&alias, "", "true").stderr, &["alias is root"]);
}

#[test]
fn a_token_with_no_account_keeps_a_uid_that_nothing_else_has() {
    if !tools::is_root("change its uid") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let tokens = ["a", "b"].map(|name| cluster.token(&format!("{name} --role user -n default")));
    let uid = |token: &str| uid_of(&cluster, token, "default");
    let uids = [uid(&tokens[0]), uid(&tokens[1]), uid(&cluster.admin())];
    assert_eq!(std::collections::BTreeSet::from(uids).len(), 3);
    assert!(uids.iter().all(|uid| *uid > 1 << 30), "{uids:?}");
    assert_eq!(uid(&tokens[0]), uids[0]);

    cluster.run("token revoke a").ok();
    assert!(!uids.contains(&uid(&cluster.token("c --role user -n default"))));
}

#[test]
fn a_pod_waits_for_a_node_that_has_its_account() {
    let Some(accounts) = Accounts::new() else { return };
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = agent_with(&accounts, &cluster, "");
    let token = cluster.token("late --role user -n default --user late");
    cluster.run_as(&token, "apply -f -", &[shared.pod("p", "", "id -un >who")]).ok();
    cluster.until("the pod says why it waits", |pods| {
        pods.get("p")["status"]["conditions"].to_string().contains("without the account late")
    });
    accounts.add("late", 61_001);
    assert_eq!(shared.lines("who", 1), ["late"]);
}

#[test]
fn an_agent_that_is_not_root_runs_only_its_own_accounts_work_and_administrators() {
    let Some(accounts) = Accounts::new() else { return };
    let cluster = Cluster::start();
    let home = accounts.add("owner", 61_001);
    accounts.add("guest", 61_002);
    let mut agent = Agent::new(&cluster, "n1", "--device-plugins false");
    std::os::unix::fs::chown(agent.state().parent().unwrap(), Some(61_001), None).unwrap();
    // The build may be in a folder that the account cannot enter.
    let built = berth_binary();
    let script = r#"touch "$0" && mount --bind "$1" "$0" && shift &&
                    exec setpriv --reuid 61001 --regid 61001 --clear-groups "$0" "$@""#;
    let program = home.join(built.file_name().unwrap());
    agent.wrap(&["sh", "-c", script, program.to_str().unwrap()]);
    agent.wrap(&accounts.wrapper());
    agent.start();

    let owner = cluster.token("owner --role user -n default --user owner");
    for token in [owner, cluster.admin()] {
        assert_eq!(uid_of(&cluster, &token, "default"), 61_001);
    }
    for (name, flags) in [("guest", " --user guest"), ("bare", "")] {
        let token = cluster.token(&format!("{name} --role user -n default{flags}"));
        cluster.run_script_as(&token, &format!("--detach --name {name}"), "true").ok();
        cluster.settled().assert_waits(name, &["agent is not root"]);
    }
}

#[test]
fn nobody_but_its_submitter_changes_what_runs_under_an_account() {
    let cluster = Cluster::start();
    let token = |name| cluster.token(&format!("{name} --role user -n default --user {name}"));
    let owner = token("owner");
    let mate = token("mate");
    let work = SharedDir::new().pod("p", "", "true");
    let suspended = job("j", "suspend: true", work.clone());
    cluster.run_as(&owner, "apply -f -", &[work.clone(), suspended.clone()]).ok();
    for edited in
        [work.annotate("berth.dev/preferred-dir", "/tmp"), suspended.spec("suspend: false")]
    {
        let edited = [edited];
        cluster.run_as(&mate, "apply -f -", &edited).refused(&["another token submitted"]);
        cluster.run_as(&owner, "apply -f -", &edited).ok();
    }
}
