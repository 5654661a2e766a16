//! Random claims, each given to kube-scheduler and to Berth on twin nodes.
//!
//! kube-scheduler 1.34 is no oracle for a few things:
//!
//! - It checks capacity against the wrong device, so shareable devices are alike, equally used, and
//!   asked for one at a time.
//! - It allocates from incomplete pools, so no pool is.
//! - It lets `distinctAttribute` pass equal values, so only the checker judges those cases.
//! - It refuses some claims that fit: see [`Case::may_be_refused_wrongly`]. Berth must still place
//!   each of those that it places.

use std::collections::{BTreeMap, BTreeSet};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::checker::{SELECTORS, check_claim, check_sharing, expression};
use crate::support::dra::*;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::{Edit, yaml};

const CASES: usize = 450;

struct Case {
    devices: Vec<Value>,
    counters: Option<Value>,
    /// The results of a claim that is there first.
    taken: Vec<Value>,
    claims: Vec<Value>,
}

struct Generator(ChaCha8Rng);

impl Generator {
    fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    fn one_of<T: Clone>(&mut self, options: &[T]) -> T {
        options.choose(&mut self.0).unwrap().clone()
    }

    fn device(&mut self, at: usize) -> Value {
        let mut device = self.one_of(&[l4, h100])(&format!("g{at}"));
        if self.chance(0.85) {
            device["attributes"]["root"] = json!({"int": self.0.random_range(0..3)});
        }
        if self.chance(0.12) {
            let effect = self.one_of(&["NoSchedule", "NoExecute"]);
            device["taints"] =
                json!([{"key": "example.com/hot", "value": "yes", "effect": effect}]);
        }
        device
    }

    fn alternative(&mut self) -> Value {
        let mut asked = json!({"deviceClassName": NVIDIA});
        if self.chance(0.12) {
            asked["allocationMode"] = "All".into();
        } else {
            asked["count"] = self.one_of(&[1, 1, 1, 2, 2, 3]).into();
        }
        if self.chance(0.5) {
            asked["selectors"] = json!([selector(&expression(self.one_of(&SELECTORS[..6]).0))]);
        }
        if self.chance(0.25) {
            asked["tolerations"] = json!([yaml(self.one_of(&[
                "{operator: Exists}",
                "{key: example.com/hot, operator: Equal, value: 'yes', effect: NoSchedule}",
                "{key: example.com/hot, operator: Equal, value: 'no'}",
            ]))]);
        }
        asked
    }

    fn request(&mut self, name: &str) -> Value {
        if self.chance(0.25) {
            let alternatives =
                ["x", "y"].map(|name| self.alternative().with(json!({"name": name})));
            return json!({"name": name, "firstAvailable": alternatives});
        }
        let mut exactly = self.alternative();
        if self.chance(0.03) {
            exactly["selectors"] = json!([selector(&expression(SELECTORS[6].0))]);
        } else if self.chance(0.06) {
            exactly["adminAccess"] = true.into();
        }
        json!({"name": name, "exactly": exactly})
    }

    fn claim(&mut self) -> Value {
        let names = &["a", "b"][..self.one_of(&[1, 1, 2])];
        let requests: Vec<Value> = names.iter().map(|name| self.request(name)).collect();
        let mut devices = json!({"requests": requests});
        if self.chance(0.35) {
            let kind = if self.chance(0.8) { "matchAttribute" } else { "distinctAttribute" };
            let attribute = self.one_of(&["gpu.nvidia.com/root", "gpu.nvidia.com/productName"]);
            let covered = &names[..self.0.random_range(0..=names.len())];
            devices["constraints"] = json!([{kind: attribute, "requests": covered}]);
        }
        devices
    }

    fn shareable_case(&mut self) -> Case {
        let policy = yaml(self.one_of(&[
            "null",
            "{default: 10Gi, validRange: {min: 10Gi, step: 10Gi}}",
            "{default: 20Gi, validValues: [20Gi, 40Gi]}",
        ]));
        let shareable = json!({"allowMultipleAllocations": true, "capacity": {"memory": {"requestPolicy": policy}}});
        let mut case =
            Case { devices: Vec::new(), counters: None, taken: Vec::new(), claims: Vec::new() };
        let used = self.one_of(&["20Gi", "40Gi", "60Gi"]);
        for at in 0..self.one_of(&[1, 2]) {
            case.devices.push(h100(&format!("g{at}")).with(shareable.clone()));
            case.taken.push(json!({
                "device": format!("g{at}"),
                "shareID": uuid::Uuid::from_u128(self.0.random()),
                "consumedCapacity": {"memory": used},
            }));
        }
        let gib = self.one_of(&[0, 5, 15, 20, 25, 40, 41, 60, 90]);
        let fields = if gib > 0 {
            format!("capacity: {{requests: {{memory: {gib}Gi}}}}")
        } else {
            String::new()
        };
        case.claims.push(asking(&fields));
        case
    }

    fn case(&mut self) -> Case {
        if self.chance(0.15) {
            return self.shareable_case();
        }
        let mut devices: Vec<Value> =
            (0..self.0.random_range(2..9)).map(|at| self.device(at)).collect();
        let counters = self.chance(0.3).then(|| {
            for device in &mut devices {
                let name = self.one_of(&["s0", "s1"]);
                let counters = json!({name: {"value": self.one_of(&["1", "1", "2", "3"])}});
                device["consumesCounters"] = json!([{"counterSet": "card", "counters": counters}]);
            }
            yaml("[{name: card, counters: {s0: {value: '4'}, s1: {value: '3'}}}]")
        });
        let most_taken = if counters.is_some() { 1 } else { devices.len() / 2 };
        let count = self.0.random_range(0..=most_taken);
        let taken =
            devices.sample(&mut self.0, count).map(|it| json!({"device": it["name"]})).collect();
        let claims = (0..self.one_of(&[1, 1, 1, 2])).map(|_| self.claim()).collect();
        Case { devices, counters, taken, claims }
    }
}

impl Case {
    /// kube-scheduler does not give back the counters of a device that a taint or a constraint then
    /// rules out. It tries no further alternative once `All` has broken a constraint. And it lets
    /// admin access take counters, and devices that the pod's other claims need.
    fn may_be_refused_wrongly(&self) -> bool {
        let asked = json!(self.claims).to_string();
        let has_taints = self.devices.iter().any(|device| device["taints"].is_array());
        let has_constraints = asked.contains("constraints");
        (self.counters.is_some() && (has_taints || has_constraints))
            || (has_constraints && asked.contains("firstAvailable") && asked.contains("All"))
            || (asked.contains("adminAccess") && (self.counters.is_some() || self.claims.len() > 1))
    }

    fn slice(&self, node: &str) -> Value {
        slice(node, &self.devices).with(json!({"spec": {"sharedCounters": self.counters}}))
    }

    fn create_node(&self, kube: &Kube, name: &str) {
        kube.create_quickly(&[fake_node(name, "cpu: 8"), self.slice(name)]);
        if !self.taken.is_empty() {
            kube.create_quickly(&[claim(&format!("{name}-taken"), asking(""))]);
            kube.set_claim_status(&format!("{name}-taken"), status_of_another(name, &self.taken));
        }
    }

    fn create_pod(&self, kube: &Kube, name: &str, scheduler: &str) {
        let mut entries = Vec::new();
        for (at, devices) in self.claims.iter().enumerate() {
            kube.create_quickly(&[claim(&format!("{name}-{at}"), devices.clone())]);
            entries.push(
                json!({"name": format!("c{at}"), "resourceClaimName": format!("{name}-{at}")}),
            );
        }
        let spec = json!({"schedulerName": scheduler, "resourceClaims": entries});
        kube.create_quickly(&[only_on(berth_pod(name, ""), name).with(json!({"spec": spec}))]);
    }
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn berth_and_kube_scheduler_agree_on_whether_claims_fit() {
    let Some(kube) = Kube::start(&format!("--scheduler {GATES}")) else { return };
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut generator = Generator(ChaCha8Rng::seed_from_u64(seed));
    let cases: Vec<Case> = (0..CASES).map(|_| generator.case()).collect();
    kube.allow_admin_access();
    kube.create(&[gpu_class()]);
    for (at, case) in cases.iter().enumerate() {
        case.create_node(&kube, &format!("k{at}"));
        case.create_node(&kube, &format!("b{at}"));
    }
    for (at, case) in cases.iter().enumerate() {
        case.create_pod(&kube, &format!("k{at}"), "default-scheduler");
        case.create_pod(&kube, &format!("b{at}"), "berth");
    }
    let cluster = kube.berth(&[]);
    let pods = kube.until_pods("each pod is judged", |pods| {
        pods.0.iter().all(|pod| pod["status"]["conditions"][0].is_object())
    });
    let claims = kube.claims();
    let by_name: BTreeMap<&str, &Value> =
        claims.iter().map(|claim| (claim["metadata"]["name"].as_str().unwrap(), claim)).collect();

    let mut faults = Vec::new();
    let mut compared = [0, 0];
    for (at, case) in cases.iter().enumerate() {
        let (ours, theirs) = (format!("b{at}"), format!("k{at}"));
        let fits = pods.node(&ours).is_some();
        let slice = case.slice(&ours);
        let asked = json!(case.claims).to_string();
        let mut verdict = check_sharing(&slice, &claims);
        for position in (0..case.claims.len()).filter(|_| fits) {
            verdict = verdict.and(check_claim(&slice, by_name[&*format!("{ours}-{position}")]));
        }
        // kube-scheduler settles one request's devices before it tries the next one's alternatives.
        let first_served = |pod: &str| -> BTreeSet<String> {
            let results = results_of(by_name[&*format!("{pod}-0")]).iter();
            results.map(|it| it["request"].to_string()).filter(|it| it.starts_with("\"a")).collect()
        };
        let they_place = pods.node(&theirs).is_some();
        let agree = if asked.contains("distinctAttribute") {
            true
        } else if case.may_be_refused_wrongly() {
            fits || !they_place
        } else {
            compared[usize::from(fits)] += 1;
            fits == they_place && first_served(&ours) == first_served(&theirs)
        };
        if !agree {
            let outcome = |pod| (kube.claimed(pod), pods.why_waiting(pod));
            verdict =
                Err(format!("Berth {:?}, kube-scheduler {:?}", outcome(&ours), outcome(&theirs)));
        }
        if let Err(fault) = verdict {
            faults.push(format!(
                "case {at}: {fault}\n{asked}\n{}\n{}",
                slice["spec"],
                json!(case.taken)
            ));
        }
    }
    assert!(faults.is_empty(), "seed {seed}: {} faults\n{}", faults.len(), faults.join("\n\n"));
    println!("seed {seed}: both refuse {} cases, and both place {}", compared[0], compared[1]);
    assert!(compared[0] + compared[1] >= 300 && compared.iter().all(|count| *count >= 75));
    cluster.assert_audit_is_clean();
}
