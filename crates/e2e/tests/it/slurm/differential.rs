//! Gives the same command lines to a real Slurm and to Berth.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use serde_json::json;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::slurm::{FIRST_JOB_ID, NODE_CPUS, RealSlurm, Shell, host_name};
use crate::support::tools::project_file;

const CASES: &str = include_str!("../../data/slurm/cases.txt");
const CASES_AT_ONCE: usize = 5;

/// The exit code, and the output with every id, time and folder made alike.
fn answer(
    shell: &Shell,
    dir: &SharedDir,
    number: usize,
    case: &str,
) -> (Option<i32>, String, String) {
    let folder = dir.path(&number.to_string());
    std::fs::create_dir(&folder)
        .and_then(|()| std::fs::set_permissions(&folder, Permissions::from_mode(0o777)))
        .unwrap();
    let prelude = project_file("crates/e2e/tests/data/slurm/prelude.sh");
    let alike = format!(
        r"sed -E 's,{},FOLDER,g; s/70[0-9]{{4}}/JOB_ID/g; s/[0-9-]{{10}}T[0-9:]{{8}}/YYYY-MM-DDTHH:MM:SS/g'",
        folder.display()
    );
    let script = format!(
        "N=case{number} HOST={}; (. '{}'; {case}\n) | {alike}; exit ${{PIPESTATUS[0]}}",
        host_name(),
        prelude.display()
    );
    let output = shell.run(&folder, &script);
    (output.code, output.stdout, output.stderr)
}

#[test]
#[ignore = "it takes minutes, and needs Slurm; scripts/slurm-check runs it"]
fn berth_answers_as_slurm_does() {
    let Some(slurm) = RealSlurm::start(true) else { return };
    let cluster = Cluster::start();
    cluster.sql(&format!("SELECT setval('pods_arrival_seq', {FIRST_JOB_ID})"));
    let mut agent = Agent::new(&cluster, &host_name(), "--fake-gpus 2xA100");
    agent.command().env("BERTH_NODE_CPU", NODE_CPUS);
    agent.start();
    cluster.apply(&[
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "main"}}),
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": host_name(), "labels": {"fast": "true"}}}),
    ]);
    let of_slurm = SharedDir::new();
    let of_berth = SharedDir::new();
    let berth = Shell::of_berth(
        &cluster,
        &cluster.token("root --role user -n default --queue main"),
        &of_berth,
    );

    let only = std::env::var("SLURM_CASES").unwrap_or_default();
    let cases =
        CASES.lines().zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let cases = Vec::from_iter(cases.filter(|(_, line)| {
        only.is_empty() || only.split(',').any(|number| number.parse() == Ok(*line))
    }));
    let left = Mutex::new(cases.iter());
    let differences = Mutex::new(Vec::new());
    let work = || {
        let next = || left.lock().unwrap().next();
        while let Some((case, line)) = next() {
            let (expected, actual) = std::thread::scope(|scope| {
                let expected = scope.spawn(|| answer(&slurm.shell, &of_slurm, *line, case));
                let actual = answer(&berth, &of_berth, *line, case);
                (expected.join().unwrap(), actual)
            });
            let says_why = actual.0 == Some(0) || expected.2.is_empty() || !actual.2.is_empty();
            if (expected.0, &expected.1) != (actual.0, &actual.1)
                || !says_why
                || actual.1.contains("gave up")
            {
                let difference =
                    format!("line {line}: {case}\n  Slurm: {expected:?}\n  Berth: {actual:?}");
                println!("{difference}");
                differences.lock().unwrap().push(*line);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..CASES_AT_ONCE {
            scope.spawn(work);
        }
    });
    let differences = differences.into_inner().unwrap();
    assert!(
        differences.is_empty(),
        "of {} cases, these lines differ: {differences:?}",
        cases.len()
    );
    cluster.assert_audit_is_clean();
}
