//! People who were handed no token: by single sign-on, and by their account on the gateway's machine.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::accounts::Accounts;
use crate::support::agent::SharedDir;
use crate::support::browser::Browser;
use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::provider::Provider;
use crate::support::{
    CommandOutput, assert_mentions, berth, eventually, http, run, tools, wrapped,
};

fn start_with_sign_on() -> Option<(Provider, Cluster)> {
    let provider = Provider::start()?;
    let of_provider = provider.settings();
    let mut settings = vec![
        ("BERTH_ADMIN_GROUPS", "sso:operators"),
        ("BERTH_USER_GROUPS", "sso:vision,sso:speech"),
    ];
    settings.extend(of_provider.iter().map(|(name, value)| (*name, value.as_str())));
    let cluster = Cluster::start_with(1, &settings);
    provider.register(&cluster.variable("BERTH_SERVER"));
    let team = |name: &str| queue(name, "").spec(&format!("groups: ['sso:{name}']"));
    cluster.apply(&[node("n", "cpu: 8"), team("vision"), team("speech")]);
    Some((provider, cluster))
}

/// A `berth` command that sees only the saved login of the person `login`.
fn command_of(cluster: &Cluster, login: &str, arguments: &str) -> Command {
    let mut command = berth();
    command.env("XDG_CONFIG_HOME", cluster.scratch().join(login)).args(arguments.split(' '));
    command
}

fn log_in(provider: &Provider, cluster: &Cluster, login: &str) -> CommandOutput {
    let server = cluster.variable("BERTH_SERVER");
    let mut command = command_of(cluster, login, &format!("login {server}"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut process = Spawned(command.spawn().unwrap());
    let mut stderr_reader = BufReader::new(process.0.stderr.take().unwrap());
    let mut stderr = String::new();
    stderr_reader.read_line(&mut stderr).unwrap();
    assert_mentions(&stderr, &["confirm the code"]);
    provider.approve(login, stderr.split(' ').nth(1).unwrap());
    stderr_reader.read_to_string(&mut stderr).unwrap();
    let stdout = std::io::read_to_string(process.0.stdout.take().unwrap()).unwrap();
    CommandOutput { code: process.0.wait().unwrap().code(), stdout, stderr }
}

#[test]
fn the_device_flow_gives_each_person_the_role_and_queues_of_their_groups() {
    let Some((provider, cluster)) = start_with_sign_on() else { return };
    for (login, group) in [("member", "vision"), ("operator", "operators"), ("guest", "guests")] {
        provider.add_person(login, &[group, "everyone"]);
    }
    let as_person = |login: &str, arguments: &str, objects: &[_]| {
        run(&mut command_of(&cluster, login, arguments), lines(objects))
    };
    assert_mentions(
        &log_in(&provider, &cluster, "member").ok().stdout,
        &["sso:member (user)", "namespace sso-member"],
    );
    as_person("member", "apply -f -", &[pod("p", "cpu: 1")]).ok();
    let pods = cluster.until_running(&["p"]);
    assert_eq!(pods.get("p")["metadata"]["namespace"], "sso-member");
    assert_eq!(pods.annotation("p", "berth.dev/assigned-queue"), Some("vision"));
    as_person("member", "apply -f -", &[pod("q", "").in_queue("speech")]).refused(&["may not use"]);
    as_person("member", "token list", &[]).refused(&["may not"]);

    let token = cluster.token("teamless --role user -n default");
    cluster.run_as(&token, "apply -f -", &[pod("q", "").in_queue("vision")]).refused(&["vision"]);

    log_in(&provider, &cluster, "guest").refused(&["guest is in no group", "user_groups"]);
    log_in(&provider, &cluster, "operator").ok();
    as_person("operator", "token revoke sso:member", &[]).ok();
    assert_eq!(as_person("member", "get pods", &[]).code, Some(1));

    cluster.sql("UPDATE tokens SET subject = 'somebody else' WHERE name = 'sso:member'");
    log_in(&provider, &cluster, "member").refused(&["somebody else has signed in as member"]);
    cluster.run("token revoke --release sso:member").ok();
    log_in(&provider, &cluster, "member").ok();
}

#[test]
fn a_browser_signs_in_at_the_provider_and_returns_to_its_page() {
    let Some((provider, cluster)) = start_with_sign_on() else { return };
    let Some(browser) = Browser::start() else { return };
    provider.add_person("member", &["vision"]);
    cluster.apply(&[pod("sso-member/mine", ""), pod("theirs", "")]);
    let server = cluster.variable("BERTH_SERVER");
    browser.open(&format!("{server}/pods"));
    browser.click("Use single sign-on");
    browser.fill("username", "member");
    browser.click("Continue");
    browser.until_it_reads(&["sso:member", "mine"]);
    assert_eq!(browser.evaluate("location.pathname"), "/pods");
    assert_eq!(browser.evaluate("document.body.innerText.includes('theirs')"), false);

    let forged = http::get(&format!("{server}/login/callback?code=1&state=2")).unwrap();
    assert_eq!((forged.status, forged.header("set-cookie")), (403, ""));
}

#[test]
fn a_local_account_is_known_by_its_groups_as_they_are_now() {
    let Some(accounts) = Accounts::new() else { return };
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    cluster.apply(&[node("n", "cpu: 8"), queue("vision", "").spec("groups: [vision]")]);
    for (login, uid) in [("member", 61_001), ("teamless", 61_002), ("outsider", 61_003)] {
        accounts.add(login, uid);
    }
    accounts.add_group("lab", 61_100, "member,teamless");
    accounts.add_group("vision", 61_101, "member");
    let socket = shared.path("socket");
    let listen = format!("127.0.0.1:{}", tools::free_port());
    let mut gateway =
        cluster.command(&format!("serve gateway --listen {listen} --user-groups lab"));
    gateway.env("BERTH_LOGIN_SOCKET", &socket).env("BERTH_ADMIN_TOKEN", cluster.admin());
    let mut gateway = wrapped(&accounts.wrapper(), &gateway);
    let _gateway = Spawned(gateway.stderr(Stdio::null()).spawn().unwrap());
    eventually("the gateway listens", || socket.exists().then_some(()));

    let as_uid = |uid: u32, arguments: &str, objects: &[_]| {
        let mut command = berth();
        command
            .args(arguments.split(' '))
            .env("BERTH_SERVER", format!("unix:{}", socket.display()));
        // With this capability the account can reach the binary, wherever that was built.
        let keep = "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search";
        let words = format!("setpriv --reuid={uid} --regid={uid} --clear-groups {keep}");
        run(&mut wrapped(&Vec::from_iter(words.split(' ')), &command), lines(objects))
    };
    as_uid(61_001, "apply -f -", &[pod("a", "")]).ok();
    as_uid(61_002, "apply -f -", &[pod("b", "")]).ok();
    let pods = cluster.until_running(&["a", "b"]);
    let place = |name| {
        json!([
            pods.get(name)["metadata"]["namespace"],
            pods.annotation(name, "berth.dev/assigned-queue"),
            pods.annotation(name, "berth.dev/submitted-by"),
        ])
    };
    assert_eq!(place("a"), json!(["user-member", "vision", "unix:member"]));
    assert_eq!(place("b"), json!(["user-teamless", "default", "unix:teamless"]));
    as_uid(61_002, "delete pod a -n user-member", &[]).refused(&["no access"]);
    as_uid(61_002, "apply -f -", &[pod("c", "").in_queue("vision")]).refused(&["may not use"]);
    as_uid(61_001, "token list", &[]).refused(&["may not"]);
    as_uid(0, "token list", &[]).ok();

    as_uid(61_003, "get pods", &[]).refused(&["outsider is in no group"]);
    accounts.add_group("lab", 61_100, "outsider");
    as_uid(61_003, "get pods", &[]).ok();

    let link = http::get(as_uid(61_003, "dashboard", &[]).ok().stdout.trim()).unwrap();
    let cookie = [("cookie", link.header("set-cookie").split(';').next().unwrap())];
    let page = || http::try_request("GET", &format!("http://{listen}/pods"), &cookie, "").unwrap();
    assert_eq!(page().status, 200);
    accounts.remove_last_group();
    assert_eq!(page().status, 403);
}
