//! KAI's Queue.

use berth_model::amounts::MICROS_PER_GPU;
use berth_model::error::FieldError;
use berth_model::names;

use super::drafts::Drafts;
use super::source::Source;
use crate::syntax::parse_duration;

/// KAI's name, Berth's, and how many of Berth's units make one of KAI's.
const RESOURCES: [(&str, &str, f64); 3] = [
    ("gpu", names::GPU, MICROS_PER_GPU as f64),
    ("cpu", names::CPU, 1.0),
    ("memory", names::MEMORY, 1e6),
];

pub fn queue(source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
    let draft = drafts.entry(source.name.clone()).or_default();
    source.take("/spec/displayName");
    source.accept("/spec/priority", 100);
    source.accept("/spec/parentQueue", "");
    draft.set("parent", source.take("/spec/parentQueue"));
    let weight = source.take("/spec/resources/gpu/overQuotaWeight");
    for (kai_name, resource, unit) in RESOURCES {
        let field = format!("spec.resources.{kai_name}");
        let pointer = format!("/spec/resources/{kai_name}");
        if source.object.pointer(&pointer).is_none() {
            continue;
        }
        source.accept(&format!("{pointer}/overQuotaWeight"), weight.clone());
        source.accept(&format!("{pointer}/overQuotaWeight"), 1);
        let mut take_amount = |key: &str| {
            let given = source.take(&format!("{pointer}/{key}"));
            match given.as_f64() {
                Some(number) => Ok(Some((number * unit).round() as i128)),
                None if given.is_null() => Ok(None),
                None => Err(FieldError::new(format!("{field}.{key}"), "must be a number")),
            }
        };
        let quota = take_amount("quota")?;
        let limit = take_amount("limit")?;
        match quota {
            Some(..0) => source.warn(
                &format!("{field}.quota"),
                "is unlimited, but a guarantee must be finite, so the queue gets no guarantee",
            ),
            None => {}
            Some(quota) => draft.guaranteed.set(resource, quota),
        }
        match limit {
            Some(..0) => {}
            Some(limit) => draft.limit.set(resource, limit.max(draft.guaranteed.get(resource))),
            None => {
                draft.limit.set(resource, draft.guaranteed.get(resource));
                source.warn(
                    &format!("{field}.limit"),
                    "is not set, which KAI takes as 0, so the queue is limited to its quota",
                );
            }
        }
    }
    draft.set("weight", weight);
    let times =
        ["preemptMinRuntime", "reclaimMinRuntime"].map(|key| source.take(&format!("/spec/{key}")));
    if times[0] != times[1] {
        source.warn(
            "spec.preemptMinRuntime",
            "differs from reclaimMinRuntime; Berth has one minRunTime, and takes the longer",
        );
    }
    let longest = times
        .into_iter()
        .max_by_key(|time| time.as_str().and_then(|time| parse_duration(time).ok()));
    draft.set("minRunTime", longest.unwrap_or_default());
    Ok(())
}
