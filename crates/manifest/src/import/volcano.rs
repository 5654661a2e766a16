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
        .map(|(name, own)| Ok((name.clone(), amount(field, name, own)?)))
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
    (draft.limit, draft.guaranteed) =
        (list(source, "spec.capability")?, list(source, "spec.deserved")?);
    // What it deserves can be taken back; what it is guaranteed is never lent.
    let kept = list(source, "spec.guarantee.resource")?;
    draft.guaranteed.raise_to(&kept);
    draft.lending_limit =
        kept.iter().map(|(name, kept)| (name, draft.guaranteed.get(name) - kept)).collect();
    draft.spec.insert("parent".into(), source.take("/spec/parent"));
    draft.spec.insert("weight".into(), source.take("/spec/weight"));
    draft.spec.extend(
        (source.object["status"]["state"] == "Closed")
            .then(|| ("closed".to_owned(), Value::Bool(true))),
    );
    Ok(())
}
