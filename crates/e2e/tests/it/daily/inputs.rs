//! The caller's variables and folder, Secrets and ConfigMaps.

use std::fs;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::until_state;
use crate::node::containers::{IMAGE, contained, has_image};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, http, run, tools};

#[test]
fn variables_and_secrets_reach_the_job_and_show_nowhere_else() {
    let cluster = Cluster::start();
    let agent = Agent::joined(&cluster, "n1", "");
    let here = SharedDir::new();
    let values = ["inherited-4f1c", "named-77ab", "filed 90de", "stored-$(c3a8)"];
    here.write("saved.env", &format!("\u{feff}# a comment\r\nexport FILED=\"{}\"\r\n", values[2]));
    let stored = run(&mut cluster.command("secret set HF_TOKEN"), format!("{}\r\n", values[3]));
    assert_eq!(stored.ok().stdout, "secret/HF_TOKEN created\n");
    let script =
        r#"echo "$INHERITED,$NAMED,$FILED,$HF_TOKEN,$BERTH_TOKEN,$SSH_AUTH_SOCK" >"$POD_NAME""#;
    let submit = |flags: &str| {
        let mut command = cluster.script(flags, script);
        command.envs([("INHERITED", values[0]), ("NAMED", values[1]), ("SSH_AUTH_SOCK", "/agent")]);
        run(command.current_dir(here.path("")), "")
    };
    submit("--name all -e NAMED --env-file saved.env --secret HF_TOKEN").ok();
    assert_eq!(here.read("all"), format!("{},,\n", values.join(",")));
    submit("--name none --export none -e NAMED").ok();
    assert_eq!(here.read("none"), format!(",{},,,,\n", values[1]));
    submit("--secret OTHER").refused(&["OTHER", "berth secret set"]);
    submit("--env-file missing.env").refused(&["missing.env", "No such file"]);
    run(&mut cluster.command("secret set BIG"), vec![b'x'; 2 << 20]).refused(&["1 MiB"]);

    let commands = [
        "get pods -o yaml",
        "get secrets -o yaml",
        "describe all",
        "describe secret HF_TOKEN",
        "report all -o json",
        "get changes -o json",
    ];
    let mut shown = Vec::from_iter(commands.map(|command| cluster.run(command).ok().stdout));
    shown.extend(
        ["GET /jobs/default/all", "GET /pods/default/all"]
            .map(|page| cluster.request_as(&cluster.admin(), page, "").body),
    );
    shown.extend(cluster.processes().iter().map(|name| cluster.log(name)).chain([agent.log()]));
    let dump =
        run(Command::new("pg_dump").arg(cluster.variable("BERTH_DATABASE_URL")), "").ok().stdout;
    assert_mentions(&dump, &["HF_TOKEN"]);
    for text in shown.iter().chain([&dump]) {
        for form in values.iter().flat_map(|value| {
            [value.to_string(), hex::encode(value), BASE64_STANDARD.encode(value)]
        }) {
            assert!(!text.contains(&form), "{form} is in {text}");
        }
    }

    // The key is in the gateway's folder, and nowhere else.
    let key = cluster.dir().join("gateway/secrets.key");
    let restart_with = |change: &dyn Fn()| {
        cluster.down().ok();
        change();
        cluster.up().ok();
    };
    drop(agent);
    restart_with(&|| fs::rename(&key, here.path("backup")).unwrap());
    let agent = Agent::joined(&cluster, "n2", "");
    let lost = submit("--node n2 --secret HF_TOKEN");
    assert_ne!(lost.code, Some(0));
    assert_mentions(&lost.stderr, &["a key that no gateway has"]);
    drop(agent);
    restart_with(&|| fs::rename(here.path("backup"), &key).unwrap());
    let _agent = Agent::joined(&cluster, "n3", "");
    submit("--node n3 --name restored --secret HF_TOKEN").ok();
    assert_mentions(&here.read("restored"), &[values[3]]);
}

#[test]
fn an_upload_carries_the_folder_less_what_git_ignores_up_to_its_limit() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    // No pod may enter this folder, as if it were on another machine.
    let project = cluster.scratch().join("project");
    for (name, text) in [
        (".git/HEAD", ""),
        (".gitignore", "data/\n*.pt\n"),
        ("data/big", ""),
        ("src/a b.py", "code\n"),
        ("src/last.pt", ""),
    ] {
        fs::create_dir_all(project.join(name).parent().unwrap()).unwrap();
        fs::write(project.join(name), text).unwrap();
    }
    std::os::unix::fs::symlink("src/a b.py", project.join("link")).unwrap();
    let upload = |flags: &str| {
        run(
            cluster
                .script(&format!("--upload {flags}"), "echo .git* * */*; cat link; touch new")
                .current_dir(&project),
            "",
        )
    };
    let expected = ".gitignore link src src/a b.py\ncode\n";
    assert_eq!(upload("").ok().stdout, expected);
    // The lines of two pods may come in any order.
    let sorted_lines = |text: &str| {
        let mut lines = Vec::from_iter(text.split_inclusive('\n').map(str::to_owned));
        lines.sort();
        lines
    };
    assert_eq!(sorted_lines(&upload("--array 0-1").ok().stdout), sorted_lines(&expected.repeat(2)));
    if has_image() {
        assert_eq!(upload(&format!("--image {IMAGE}")).ok().stdout, expected);
    }
    assert!(!project.join("new").exists());

    fs::File::create(project.join("weights.bin")).unwrap().set_len(2 << 30).unwrap();
    upload("--name big").refused(&["1 GiB", "weights.bin", ".gitignore"]);
    cluster.run("report big").refused(&["not found"]);
}

#[test]
fn a_container_gets_secrets_and_config_maps_as_variables_and_files() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    let uses = json!({
        "envFrom": [{"configMapRef": {"name": "settings"}, "prefix": "MY_"}],
        "env": [{"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}}],
        "volumeMounts": [{"name": "login", "mountPath": "/login"}, {"name": "settings", "mountPath": "/settings"}],
    });
    let volumes = "volumes: [{name: login, secret: {secretName: login}}, {name: settings, configMap: {name: settings}}]";
    cluster.apply(&[
        object("v1", "Secret", "login").with(json!({"stringData": {"password": "sesame"}})),
        object("v1", "ConfigMap", "settings").with(json!({"data": {"RATE": "0.1"}})),
        contained("reader", "echo $MY_RATE $PASSWORD; cat /login/password /settings/RATE", uses)
            .spec(volumes),
        contained("lacking", "true", json!({"envFrom": [{"secretRef": {"name": "absent"}}]})),
    ]);
    assert_eq!(cluster.run("logs -f reader").ok().stdout, "0.1 sesame\nsesame0.1");
    assert_mentions(
        until_state(&cluster, "lacking", "Failed")["message"].as_str().unwrap(),
        &["no Secret \"absent\""],
    );
    let outsider = cluster.token("outsider --role user -n other");
    cluster.run_as(&outsider, "get secrets -n default", &[]).refused(&["no access"]);
    cluster
        .run_script_as(&outsider, "--secret PASSWORD=login/password", "true")
        .refused(&["no secret"]);
}

#[test]
fn a_private_image_is_pulled_with_the_registrys_password_and_not_without() {
    let Some(registry) =
        tools::find("htpasswd").and(tools::find("docker-registry")).filter(|_| has_image())
    else {
        return;
    };
    let dir = SharedDir::new();
    let host = format!("127.0.0.1:{}", tools::free_port());
    dir.write(
        "passwords",
        &run(Command::new("htpasswd").args(["-Bbn", "robot", "sesame"]), "").ok().stdout,
    );
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": dir.path("images")}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "test", "path": dir.path("passwords")}},
    });
    dir.write("registry.yml", &config.to_string());
    let mut serve = Command::new(registry);
    let _registry = Spawned(
        serve
            .arg("serve")
            .arg(dir.path("registry.yml"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    eventually("the registry answers", || http::get(&format!("http://{host}/v2/")));
    let image = format!("{host}/private:1");
    let docker = |script: String| {
        run(Command::new("sh").args(["-ec", &script]).env("DOCKER_CONFIG", dir.path("docker")), "")
    };
    docker(format!("docker login -u robot -p sesame {host}; echo FROM {IMAGE} | docker build --label of={host} -t {image} -; docker push {image}; docker rmi {image}")).ok();

    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    run(
        &mut cluster.command(&format!("secret set registry --registry {host} --username robot")),
        "sesame\n",
    )
    .ok();
    let assert_refused = |name: &str| {
        cluster.run_script(&format!("--detach --name {name} --image {image}"), "echo ran").ok();
        let output = eventually("its pull has failed", || {
            Some(cluster.run(&format!("logs {name}")))
                .filter(|output| output.stderr.contains("auth") || !output.stdout.is_empty())
        });
        assert_eq!(output.stdout, "");
        cluster.run(&format!("delete pod {name}")).ok();
    };
    assert_refused("before");
    assert_eq!(
        cluster
            .run_script(&format!("--image {image} --pull-secret registry"), "echo ran")
            .ok()
            .stdout,
        "ran\n"
    );
    // The node now has the image, which must not spare another pod the password.
    assert_refused("after");
    docker(format!("docker rmi {image}"));
}
