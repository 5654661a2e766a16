//! Judges allocations by Kubernetes' rules, from the objects' JSON alone. It uses none of Berth's
//! code, and no CEL: it knows the meaning of each selector that the tests use.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::dra::{list, results_of};

type Predicate = fn(&Value) -> bool;

/// `@` stands for the driver's attributes.
pub const SELECTORS: [(&str, Predicate); 7] = [
    ("@.productName == 'H100'", |device| device["attributes"]["productName"]["string"] == "H100"),
    ("@.productName.startsWith('L')", |device| {
        device["attributes"]["productName"]["string"] == "L4"
    }),
    ("@.?root.orValue(0) > 0", |device| device["attributes"]["root"]["int"].as_i64() > Some(0)),
    ("has(@.root)", |device| device["attributes"]["root"].is_object()),
    ("@.cudaComputeCapability.isGreaterThan(semver('8.10.0'))", |device| {
        device["attributes"]["cudaComputeCapability"]["version"] == "9.0.0"
    }),
    ("device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0", |device| {
        amount(&device["capacity"]["memory"]["value"]) >= 40 << 30
    }),
    ("@.nope == 1", |_| false),
];

pub fn expression(short: &str) -> String {
    short.replace('@', "device.attributes['gpu.nvidia.com']")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn amount(quantity: &Value) -> u64 {
    match text(quantity).strip_suffix("Gi") {
        Some(gib) => gib.parse::<u64>().unwrap() << 30,
        None => text(quantity).parse().unwrap(),
    }
}

fn require(holds: bool, rule: &str, subject: &Value) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{rule}: {subject}")) }
}

fn is_selected(asked: &Value, device: &Value) -> bool {
    let passes = list(&asked["selectors"]).iter().all(|selector| {
        let mut known = SELECTORS.iter();
        known.find(|(short, _)| selector["cel"]["expression"] == expression(short)).unwrap().1(
            device,
        )
    });
    let memory = &asked["capacity"]["requests"]["memory"];
    passes && (memory.is_null() || amount(memory) <= amount(&device["capacity"]["memory"]["value"]))
}

fn is_tolerated(asked: &Value, taint: &Value) -> bool {
    list(&asked["tolerations"]).iter().any(|toleration| {
        (toleration["key"].is_null() || toleration["key"] == taint["key"])
            && (toleration["effect"].is_null() || toleration["effect"] == taint["effect"])
            && (toleration["operator"] == "Exists" || toleration["value"] == taint["value"])
    })
}

/// The memory that a share of the device must consume.
fn rounded_memory(asked: &Value, device: &Value) -> u64 {
    let capacity = &device["capacity"]["memory"];
    let policy = &capacity["requestPolicy"];
    let wanted = &asked["capacity"]["requests"]["memory"];
    if wanted.is_null() {
        return amount(if policy.is_null() { &capacity["value"] } else { &policy["default"] });
    }
    let mut valid: Vec<u64> = list(&policy["validValues"]).iter().map(amount).collect();
    let range = &policy["validRange"];
    if range.is_object() {
        valid.extend((0..100).map(|steps| amount(&range["min"]) + steps * amount(&range["step"])));
    }
    if policy.is_null() {
        valid.push(amount(wanted));
    }
    valid.into_iter().find(|valid| *valid >= amount(wanted)).unwrap_or(u64::MAX)
}

fn device_of<'s>(slice: &'s Value, result: &Value) -> Result<&'s Value, String> {
    let spec = &slice["spec"];
    let is_of_pool = result["driver"] == spec["driver"] && result["pool"] == spec["pool"]["name"];
    let found = list(&spec["devices"]).iter().find(|device| device["name"] == result["device"]);
    found.filter(|_| is_of_pool).ok_or(format!("the node has no such device: {result}"))
}

/// Whether the claim has just what it asks for, from the node's one `slice`.
pub fn check_claim(slice: &Value, claim: &Value) -> Result<(), String> {
    let results = results_of(claim);
    let mut accounted_for = 0;
    for request in list(&claim["spec"]["devices"]["requests"]) {
        let name = text(&request["name"]);
        let subrequests = list(&request["firstAvailable"]).iter();
        let mut served: Vec<(Vec<&Value>, &Value)> = subrequests
            .map(|sub| (format!("{name}/{}", text(&sub["name"])), sub))
            .chain([(name.to_owned(), &request["exactly"])])
            .map(|(name, asked)| {
                (results.iter().filter(|it| it["request"] == name).collect(), asked)
            })
            .collect();
        served.retain(|(given, _)| !given.is_empty());
        require(served.len() == 1, "not just one alternative is served", request)?;
        let (given, asked) = &served[0];
        let selected = list(&slice["spec"]["devices"]).iter().filter(|it| is_selected(asked, it));
        let count = asked["count"].as_u64().map_or(selected.count(), |count| count as usize);
        let devices: BTreeSet<&str> = given.iter().map(|result| text(&result["device"])).collect();
        require(given.len() == count && devices.len() == count, "the count is wrong", asked)?;
        given.iter().try_for_each(|result| check_result(slice, asked, result))?;
        accounted_for += count;
    }
    require(accounted_for == results.len(), "a result serves no request", claim)?;

    for constraint in list(&claim["spec"]["devices"]["constraints"]) {
        let must_match = constraint["matchAttribute"].is_string();
        let field = if must_match { "matchAttribute" } else { "distinctAttribute" };
        let (_, attribute) = text(&constraint[field]).split_once('/').unwrap();
        let named = list(&constraint["requests"]);
        let mut values = Vec::new();
        for result in results {
            let request = text(&result["request"]).split('/').next().unwrap();
            if named.is_empty() || named.iter().any(|it| it == request || *it == result["request"])
            {
                values.push(device_of(slice, result)?["attributes"][attribute].to_string());
            }
        }
        let distinct = BTreeSet::from_iter(&values).len();
        let holds = if must_match { distinct <= 1 } else { distinct == values.len() };
        require(
            holds && values.iter().all(|it| it != "null"),
            "a constraint is broken",
            constraint,
        )?;
    }

    let term = &claim["status"]["allocation"]["nodeSelector"]["nodeSelectorTerms"][0];
    let is_tied = term["matchFields"][0]["values"][0] == slice["spec"]["nodeName"];
    require(is_tied, "the claim is not tied to its node", claim)?;
    let finalizers = list(&claim["metadata"]["finalizers"]);
    require(
        finalizers == ["resource.kubernetes.io/delete-protection"],
        "nobody would free it",
        claim,
    )
}

fn check_result(slice: &Value, asked: &Value, result: &Value) -> Result<(), String> {
    let device = device_of(slice, result)?;
    require(is_selected(asked, device), "the device is not selected", result)?;
    let tolerates = list(&device["taints"]).iter().all(|taint| is_tolerated(asked, taint));
    require(tolerates, "a taint is not tolerated", result)?;
    require(result["tolerations"] == asked["tolerations"], "tolerations are not copied", result)?;
    let is_admin = asked["adminAccess"] == true;
    require((result["adminAccess"] == true) == is_admin, "adminAccess is wrong", result)?;
    let is_shareable = device["allowMultipleAllocations"] == true;
    require(result["shareID"].is_string() == is_shareable, "shareID is wrong", result)?;
    let is_rounded = !is_shareable
        || amount(&result["consumedCapacity"]["memory"]) == rounded_memory(asked, device);
    require(is_rounded, "the share has the wrong size", result)
}

/// Whether the claims together take no more of the slice than it has.
pub fn check_sharing<'c>(
    slice: &Value,
    claims: impl IntoIterator<Item = &'c Value>,
) -> Result<(), String> {
    let mut by_device = BTreeMap::<&str, Vec<&Value>>::new();
    for result in claims.into_iter().flat_map(results_of) {
        if result["pool"] == slice["spec"]["pool"]["name"] && result["adminAccess"] != true {
            by_device.entry(text(&result["device"])).or_default().push(result);
        }
    }
    let mut drawn = BTreeMap::<(&str, &str), u64>::new();
    for results in by_device.values() {
        let device = device_of(slice, results[0])?;
        if device["allowMultipleAllocations"] == true {
            let sum: u64 = results.iter().map(|it| amount(&it["consumedCapacity"]["memory"])).sum();
            require(sum <= amount(&device["capacity"]["memory"]["value"]), "overdrawn", device)?;
        } else {
            require(results.len() == 1, "the device is given twice", device)?;
        }
        for draw in list(&device["consumesCounters"]) {
            for (name, counter) in draw["counters"].as_object().unwrap() {
                let sum = drawn.entry((text(&draw["counterSet"]), name)).or_default();
                *sum += amount(&counter["value"]);
            }
        }
    }
    drawn.into_iter().try_for_each(|((name, counter), sum)| {
        let set =
            list(&slice["spec"]["sharedCounters"]).iter().find(|it| it["name"] == name).unwrap();
        require(sum <= amount(&set["counters"][counter]["value"]), "a counter is overdrawn", set)
    })
}
