//! kube-bridge is killed after each of its writes. Every story has a namespace and a node of its name.

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::Call;
use berth_kube::resources::{NODE, POD};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::checker::check_sharing;
use crate::support::dra::*;
use crate::support::kube::{Kube, berth_pod};
use crate::support::objects::{Edit, gang, object};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Template,
    Extended,
    /// Two members, each with a claim of its own and a third that they share.
    Gang,
}

#[derive(Clone, Copy)]
enum Twist {
    None,
    /// The pods are deleted after this many writes, and another needs their devices.
    Deleted(usize),
    /// The node is tainted after this many writes, so that they must be undone.
    Tainted(usize),
}

struct Story {
    name: String,
    kind: Kind,
    twist: Twist,
    writes: usize,
}

impl Story {
    fn gpus(&self) -> usize {
        if self.kind == Kind::Gang { 3 } else { 1 }
    }

    fn in_namespace(&self, object: Value) -> Value {
        object.with(json!({"metadata": {"namespace": self.name}}))
    }

    fn pod_names(&self) -> Vec<String> {
        (0..if self.kind == Kind::Gang { 2 } else { 1 })
            .map(|at| format!("{}-{at}", self.name))
            .collect()
    }

    fn surroundings(&self) -> Vec<Value> {
        let namespaced = [
            object("v1", "ServiceAccount", "worker"),
            template("one", asking("")),
            template("all", asking("allocationMode: All")),
            claim("shared", asking("")),
        ];
        let mut objects = node_with_gpus(&self.name, self.gpus());
        objects.push(object("v1", "Namespace", &self.name));
        objects.extend(namespaced.map(|object| self.in_namespace(object)));
        objects
    }

    fn at_home(&self, pod: Value) -> Value {
        self.in_namespace(only_on(pod, &self.name).spec("serviceAccountName: worker"))
    }

    fn work(&self) -> Vec<Value> {
        let name = &self.pod_names()[0];
        let member = |name: &str| {
            self.at_home(berth_pod(name, "")).spec(
                "resourceClaims: [{name: a, resourceClaimTemplateName: one}, {name: b, resourceClaimName: shared}]",
            )
        };
        match self.kind {
            Kind::Template => vec![self.at_home(pod_from_template(name, "one"))],
            Kind::Extended => vec![self.at_home(berth_pod(name, "gpu: 1"))],
            Kind::Gang => gang(&self.name, 2, "", member)
                .into_iter()
                .map(|it| self.in_namespace(it))
                .collect(),
        }
    }

    fn has_turned(&self) -> bool {
        matches!(self.twist, Twist::Deleted(after) | Twist::Tainted(after) if self.writes >= after)
    }

    fn count_write(&mut self, kube: &Kube) {
        self.writes += 1;
        match self.twist {
            Twist::Deleted(after) if after == self.writes => {
                for name in self.pod_names() {
                    let now = json!({"gracePeriodSeconds": 0});
                    kube.send(Call::delete(POD.path(&self.name, &name), now)).unwrap();
                }
                let next = pod_from_template(&format!("{}-next", self.name), "all");
                kube.create_quickly(&[self.at_home(next)]);
            }
            Twist::Tainted(after) if after == self.writes => {
                let taints = json!({"spec": {"taints": [{"key": "gone", "effect": "NoSchedule"}]}});
                kube.send(Call::merge(NODE.path("", &self.name), taints)).unwrap();
            }
            _ => {}
        }
    }

    /// The pods that are bound in the end.
    fn survivors(&self) -> Vec<String> {
        match self.twist {
            Twist::None => self.pod_names(),
            Twist::Deleted(_) => vec![format!("{}-next", self.name)],
            Twist::Tainted(_) => Vec::new(),
        }
    }

    /// Whether the survivors have all the devices, or with no survivor the pods wait and have none.
    fn has_ended(&self, pods: &crate::support::Pods, claims: &[Value]) -> bool {
        let claims = claims.iter().filter(|claim| claim["metadata"]["namespace"] == self.name);
        let devices = claims.flat_map(results_of).count();
        let waits = |pod: &String| pods.why_waiting(pod).is_some_and(|why| why.contains("taint"));
        match self.twist {
            Twist::Deleted(_) | Twist::Tainted(_) if !self.has_turned() => false,
            Twist::Tainted(_) => devices == 0 && self.pod_names().iter().all(waits),
            _ => {
                devices == self.gpus() && self.survivors().iter().all(|it| pods.node(it).is_some())
            }
        }
    }
}

fn stories() -> Vec<Story> {
    // With the number of writes that come before the first bind.
    let kinds =
        [("template", Kind::Template, 2), ("extended", Kind::Extended, 3), ("gang", Kind::Gang, 7)];
    let mut stories = Vec::new();
    for (name, kind, writes) in kinds {
        let twists = (1..=writes).flat_map(|after| [Twist::Deleted(after), Twist::Tainted(after)]);
        for (at, twist) in twists.chain([Twist::None]).enumerate() {
            stories.push(Story { name: format!("{name}{at}"), kind, twist, writes: 0 });
        }
    }
    stories
}

/// No device is in two claims, and a bound pod has all its devices.
#[track_caller]
fn assert_sound(kube: &Kube, stories: &[Story]) {
    let pods = kube.pods();
    let claims = kube.claims();
    for story in stories {
        assert_eq!(check_sharing(&node_with_gpus(&story.name, story.gpus())[1], &claims), Ok(()));
    }
    for name in pods.bound() {
        let pod = pods.get(name);
        let has_extended = pod["status"]["extendedResourceClaimStatus"].is_object();
        let needed = list(&pod["spec"]["resourceClaims"]).len() + usize::from(has_extended);
        let reserved = claims.iter().filter(|claim| is_reserved_for(claim, name)).count();
        assert_eq!(reserved, needed.max(1), "{pod:#}");
    }
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn no_device_leaks_or_is_in_two_claims_whichever_write_kube_bridge_dies_after() {
    let Some(kube) = Kube::with_crds(&format!("--controllers {GATES}")) else { return };
    let mut stories = stories();
    kube.create(&[gpu_class().spec("extendedResourceName: nvidia.com/gpu")]);
    kube.create_quickly(&Vec::from_iter(stories.iter().flat_map(Story::surroundings)));
    kube.create_quickly(&Vec::from_iter(stories.iter().flat_map(Story::work)));
    let (_proxy, url, kubeconfig) = kube.behind_proxy("write_gate.py");
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let gate = |command: &str| {
        let mut response = client.get(format!("{url}/gate/{command}")).call().unwrap();
        Vec::from_iter(response.body_mut().read_to_string().unwrap().lines().map(str::to_owned))
    };
    let cluster = kube.berth(&[("BERTH_KUBECONFIG", &kubeconfig)]);

    for kills in 0.. {
        assert!(kills < 40, "the stories do not end");
        let mut passed = BTreeSet::new();
        let mut idle = Vec::new();
        let has_moved = crate::support::poll_every(std::time::Duration::from_millis(200), || {
            passed = BTreeSet::from_iter(gate("passed"));
            let (pods, claims) = (kube.pods(), kube.claims());
            let open = stories
                .iter()
                .filter(|it| !passed.contains(&it.name) && !it.has_ended(&pods, &claims));
            idle = open.map(|story| (story.name.clone(), story.writes)).collect();
            idle.is_empty().then_some(())
        });
        if has_moved.is_none() {
            let objects =
                kube.kubectl(&format!("get pods,resourceclaims -o yaml -n {}", idle[0].0));
            panic!("these stories neither write nor end: {idle:?}\n{}", objects.stdout);
        }
        if passed.is_empty() {
            println!(
                "{kills} kills, after {} writes",
                stories.iter().map(|it| it.writes).sum::<usize>()
            );
            break;
        }
        // Frozen first, so that no next leader writes before the stories have taken their turns.
        cluster.signal("kube-bridge", Signal::STOP);
        assert_sound(&kube, &stories);
        for story in stories.iter_mut().filter(|story| passed.contains(&story.name)) {
            story.count_write(&kube);
        }
        gate("next");
        cluster.signal("kube-bridge", Signal::KILL);
    }

    let devices_by_claim = || -> BTreeMap<String, Value> {
        let allocated = kube.claims().into_iter().filter(|claim| !results_of(claim).is_empty());
        allocated.map(|it| (it["metadata"]["uid"].to_string(), it["status"].clone())).collect()
    };
    let before = devices_by_claim();
    assert!(!gate("late").is_empty());
    assert_eq!(devices_by_claim(), before, "a dead leader's write took effect");
    assert_sound(&kube, &stories);
    let mut survivors: Vec<String> = stories.iter().flat_map(Story::survivors).collect();
    survivors.sort();
    assert_eq!(kube.pods().bound(), survivors);
    assert_eq!(cluster.pods().running(), survivors);
    cluster.assert_audit_is_clean();
}
