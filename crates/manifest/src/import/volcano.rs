//! Volcano's Queue.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use serde_json::Value;

use super::{Drafts, Source, amount};

fn list(source: &mut Source, field: &str) -> Result<Amounts, FieldError> {
    let given = source.take(&format!("/{}", field.replace('.', "/")));
    given
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| Ok((name.clone(), amount(field, name, value)?)))
        .collect()
}

pub fn queue(source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
    source.accept("/spec/reclaimable", true);
    source.accept("/spec/parent", "root");
    source.accept("/spec/dequeueStrategy", "traverse");
    if source.name == "root" {
        source.accept("/spec/weight", 1);
        return Ok(());
    }
    let draft = drafts.entry(source.name.clone()).or_default();
    draft.limit = list(source, "spec.capability")?;
    draft.guaranteed = list(source, "spec.deserved")?;
    // Volcano lends and reclaims a queue's `deserved` amount, and never lends its `guarantee`.
    let kept = list(source, "spec.guarantee.resource")?;
    draft.guaranteed.raise_to(&kept);
    draft.lending_limit =
        kept.iter().map(|(name, kept)| (name, draft.guaranteed.get(name) - kept)).collect();
    draft.spec.insert("parent".into(), source.take("/spec/parent"));
    draft.spec.insert("weight".into(), source.take("/spec/weight"));
    if source.object["status"]["state"] == "Closed" {
        draft.spec.insert("closed".to_owned(), Value::Bool(true));
    }
    Ok(())
}
