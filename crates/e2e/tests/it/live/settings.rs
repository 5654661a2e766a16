//! Where settings come from, and what a wrong one does.

use berth_settings::SETTINGS;

use crate::support::{CommandOutput, assert_mentions, berth, run, tools};

fn with(command: &str, toml: &str, variables: &[(&str, &str)]) -> CommandOutput {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("berth.toml"), toml).unwrap();
    let mut berth = berth();
    berth.current_dir(dir.path()).args(command.split(' ')).args(["--config", "berth.toml"]);
    run(berth.envs(variables.iter().copied()), "")
}

#[test]
fn flags_win_over_variables_and_they_over_the_file() {
    let toml = "batch_size = 1\nhistory = '1d'\npolicy = 'spread'\nenforce_rules = true";
    let variables = [
        ("BERTH_BATCH_SIZE", "2"),
        ("BERTH_HISTORY", "2d"),
        ("BERTH_INSTANCE", "007"),
        ("BERTH_SERVICE_HOST", "x"),
    ];
    let output = with("config --batch-size 3", toml, &variables).ok();
    let expected = [
        "batch_size = \"3\" # --batch-size",
        "history = \"2d\" # BERTH_HISTORY",
        "policy = \"spread\" # berth.toml",
        "enforce_rules = \"true\" # berth.toml",
        "instance = \"007\"",
        "log = \"info\" # default",
    ];
    assert_mentions(&output.stdout.split_whitespace().collect::<Vec<_>>().join(" "), &expected);
    assert_mentions(&output.stderr, &["BERTH_SERVICE_HOST is not a setting"]);
}

#[test]
fn a_misspelt_key_or_a_bad_value_stops_the_service_and_is_named() {
    let servers = "database_url = 'postgres://127.0.0.1:9'\nnats_url = 'nats://127.0.0.1:9'\n";
    let check = |flags: &str, toml: &str, variable: &[(&str, &str)], words: &[&str]| {
        with(&format!("serve allocator{flags}"), &format!("{servers}{toml}"), variable)
            .refused(words);
    };
    check("", "batch_sise = 5", &[], &["berth.toml", "batch_sise", "did you mean \"batch_size\""]);
    check("", "[log]\nlevel = 'info'", &[], &["berth.toml", "log"]);
    check("", "history = 'soon'", &[], &["history (berth.toml)", "soon"]);
    check("", "", &[("BERTH_POLCY", "room")], &["BERTH_POLCY", "did you mean BERTH_POLICY"]);
    check("", "", &[("BERTH_LOG", "verbose")], &["BERTH_LOG", "not a level"]);
    check("", "", &[("OTEL_TRACES_EXPORTER", "zipkin")], &["OTEL_TRACES_EXPORTER"]);
    check(
        "",
        "",
        &[("OTEL_TRACES_EXPORTER", "otlp"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "udp")],
        &["OTEL_EXPORTER_OTLP_PROTOCOL"],
    );
    check(" --batch-size 0", "", &[], &["batch_size (--batch-size)", "1 to 2048"]);
    check(" --tls-cert-file berth.toml", "", &[], &["tls_key_file", "is required"]);
    check(" --nats-password-file nowhere", "", &[], &["nats_password_file", "nowhere"]);
    run(berth().args(["serve", "allocator"]), "").refused(&["BERTH_DATABASE_URL", "required"]);
    assert_eq!(with("serve allocator --database-url x", "", &[]).code, Some(2));
}

#[test]
fn config_and_its_errors_show_no_secret() {
    let files = [
        "database_url = 'postgres://u:hunter2@db/berth'\nnats_url = 'nats://hunter2@a, tls://u:hunter2@b'",
        "database_url = 'postgres://db/berth?password=hunter2'\nadmin_token = 'hunter2-hunter2-hunter2'",
        "database_url = 'postgres://u:12/hunter2@db'\nnats_url = 'nats://u:hunter2,x@a'",
        "admin_token = hunter2",
        "admin_token = 'hunter2'",
    ];
    let runs = files.map(|toml| with("config", toml, &[]));
    assert!(!format!("{runs:?}").contains("hunter2"), "{runs:#?}");
    assert_mentions(&runs[0].stdout, &["postgres://(hidden)@db/berth", "tls://(hidden)@b"]);
    assert_mentions(&runs[3].stderr, &["berth.toml", "line 1"]);
}

#[test]
fn the_reference_lists_every_setting_with_its_default() {
    let docs = std::fs::read_to_string(tools::project_file("docs/settings.md")).unwrap();
    for setting in SETTINGS {
        let row = docs.lines().find(|line| line.starts_with(&format!("| `{}` |", setting.key)));
        assert!(
            row.is_some_and(|row| row.contains(setting.default.unwrap_or_default())),
            "{}",
            setting.key
        );
    }
}
