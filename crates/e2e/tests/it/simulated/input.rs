//! Files as people save them.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, berth, run, try_simulate};

const YAML: &str = "# a node and a pod
---
apiVersion: v1
kind: Node
metadata: {name: n}   # not a boolean
status:
  allocatable: &size {cpu: 1, nvidia.com/gpu: 1}
  capacity: *size
---
---
# nothing here
---
apiVersion: v1
kind: Pod
metadata:
  name: y
spec:
  hostNetwork: no
  containers:
  - &first {name: a, resources: {limits: {cpu: 0.5}}}
  - <<: *first
    name: b
...
";

const NODES: &str =
    "sn,cpu_milli,memory_mib,gpu,model\nn1,8000,4096,2,T4\nn2,8000,4096,2,V100\nn3,1000,1024,0,\n";
const PODS: &str =
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time
a,2000,1024,1,460,V100|A10,0,50
b,4000,1024,2,1000,T4,10,30
c,500,0,0,0,,20,
";

fn trace(pods: impl AsRef<[u8]>, flags: &[&str]) -> crate::support::CommandOutput {
    let nodes = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&nodes, NODES).unwrap();
    try_simulate(pods, &[&["-f", nodes.path().to_str().unwrap()], flags].concat())
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn yaml_reads_the_same_however_it_was_saved() {
    let expected = try_simulate(YAML, &[]).items();
    assert_eq!(Pods(expected.clone()).running(), ["y"]);
    for saved in [
        YAML.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{YAML}").into_bytes(),
        utf16(YAML),
    ] {
        assert_eq!(try_simulate(saved, &[]).items(), expected);
    }
}

#[test]
fn json_may_be_a_list_an_array_or_a_stream() {
    let objects = [node("n", "cpu: 1"), pod("p", "cpu: 1")];
    let typed_list = json!({"apiVersion": "v1", "kind": "PodList", "items": [objects[1].clone().with(json!({"kind": null, "apiVersion": null}))]});
    let forms = [
        format!("{:#}", json!({"apiVersion": "v1", "items": objects, "kind": "List"})),
        json!(objects).to_string(),
        format!("{:#}\n{typed_list}", objects[0]),
        format!("{}\n---\n{}", objects[0], objects[1]),
    ];
    for form in forms {
        assert_eq!(Pods(try_simulate(&form, &[]).items()).running(), ["p"], "{form}");
    }
}

#[test]
fn kubectl_output_is_taken_as_it_comes() {
    let output = try_simulate(include_str!("../../data/kubectl-get.yaml"), &[]);
    assert_eq!(output.stderr, "");
    let pods = Pods(output.items());
    assert_eq!(
        (pods.running(), pods.in_phase("Succeeded")),
        (vec!["serving", "waiting"], vec!["done"])
    );
    assert_eq!(pods.get("serving")["spec"]["priority"], 1000);
    assert_eq!(pods.get("serving")["spec"]["volumes"][0]["projected"]["defaultMode"], 420);
}

#[test]
fn a_trace_becomes_nodes_and_pods() {
    let pods = Pods(trace(PODS, &[]).items());
    assert_eq!((pods.running().len(), pods.node("a"), pods.node("b")), (3, Some("n2"), Some("n1")));
    assert_eq!((&pods.devices("a")[0]["milli"], pods.devices("b").len()), (&json!(460), 2));

    let replayed = Pods(trace(PODS, &["--replay", "--until", "30s"]).items());
    assert_eq!((replayed.running(), replayed.placed_at("b")), (vec!["a", "c"], Some("10")));
}

#[test]
fn csv_reads_the_same_however_it_was_saved() {
    let each_line = |change: &dyn Fn(&str) -> String| {
        PODS.lines().map(|line| change(line) + "\n").collect::<String>()
    };
    let (header, rows) = PODS.split_once('\n').unwrap();
    let variants = [
        PODS.replace(',', ";"),
        PODS.replace(',', "\t"),
        PODS.replace(',', ", "),
        PODS.replace('\n', "\r\n"),
        PODS.replace('\n', "\r"),
        PODS.replace('\n', "\n\n,,,,,,,\n"),
        PODS.replace("2000", "2000.0"),
        PODS.replace("2000", "2.0000E+03"),
        format!("\u{feff}{PODS}"),
        format!("Pods, week 12\n\n{PODS}"),
        format!("sep=;\n{}", PODS.replace(',', ";")),
        format!("{}\n{rows}", header.to_uppercase().replace('_', " ")),
        format!("{PODS}{header}\n"),
        each_line(&|line| line.split(',').rev().collect::<Vec<_>>().join(",")),
        each_line(&|line| format!("\"{}\"", line.replace(',', "\",\""))),
    ];
    let expected = trace(PODS, &[]).items();
    for variant in variants
        .map(String::into_bytes)
        .into_iter()
        .chain([utf16(PODS), [b"Caf\xe9\n", PODS.as_bytes()].concat()])
    {
        assert_eq!(trace(&variant, &[]).items(), expected, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_bad_cell_is_named_by_line_and_column() {
    trace(PODS.replace("4000", "\"4,000\""), &[]).refused(&[
        "standard input:3",
        "Pod \"b\"",
        "cpu_milli",
        "4,000",
    ]);
    trace(format!("Title\n\n{}", PODS.replace("\nb,4000", "\n\nb,")), &[])
        .refused(&["standard input:6", "cpu_milli: is empty"]);
    trace(PODS.replace("460", "1460"), &[]).refused(&[
        "standard input:2",
        "gpu_milli",
        "1 to 1000",
    ]);
    trace(PODS.replace("500,0", "500,99999999999999999"), &[]).refused(&[
        "standard input:4",
        "memory",
        "too large",
    ]);
    trace(PODS.replace("num_gpu", "gpus"), &[]).refused(&["num_gpu is missing"]);
    assert_mentions(
        &trace(PODS.replace("gpu_spec", "gpu_specs"), &[]).ok().stderr,
        &["gpu_specs", "did you mean \"gpu_spec\""],
    );
}

#[test]
fn a_misspelt_field_is_a_warning_in_kubernetes_kinds_and_is_kept() {
    let output =
        try_simulate(lines(&[node("n", "cpu: 1"), pod("p", "").spec("nodeSelectr: {a: b}")]), &[]);
    assert_mentions(
        &output.stderr,
        &["warning", "Pod default/p", "spec.nodeSelectr", "did you mean \"nodeSelector\""],
    );
    let pods = Pods(output.items());
    assert_eq!(
        (pods.running(), &pods.get("p")["spec"]["nodeSelectr"]),
        (vec!["p"], &json!({"a": "b"}))
    );
}

#[test]
fn input_past_a_limit_is_refused() {
    let bomb = (1..12).fold("a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned(), |text, level| {
        format!("{text}a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(", "))
    });
    try_simulate(bomb, &[]).refused(&["larger than the limit of 3 MiB"]);
    try_simulate(format!("{{\"a\": {}", "[".repeat(100_000)), &[])
        .refused(&["nested more than 64"]);
    try_simulate(format!("a: {}", "[".repeat(100_000)), &[]).refused(&["standard input"]);
    try_simulate("{}\n".repeat(500_001), &[]).refused(&["at most 500000 objects"]);
    let wide: Vec<Value> = pods("j", 6, |name| job(name, "parallelism: 100000", pod("t", "")));
    try_simulate(lines(&wide), &[]).refused(&["Job default/j-5", "at most 500000 objects"]);

    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len((256 << 20) + 1).unwrap();
    run(berth().args(["simulate", "-f"]).arg(large.path()), "").refused(&["at most 256 MiB"]);
}

#[test]
fn a_wrong_call_exits_with_two() {
    for call in [
        "simulate",
        "get bananas",
        "simulate -f - --until soon",
        "simulate -f - --policy room,fgd",
        "apply -f - -f -",
        "delete pods",
    ] {
        assert_eq!(run(berth().args(call.split(' ')), "").code, Some(2), "{call}");
    }
    run(berth().args(["simulate", "-f", "no-such-file.yaml"]), "").refused(&["no-such-file.yaml"]);
}
