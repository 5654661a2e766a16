//! Translates other schedulers' labels and annotations into Berth's.

use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::names;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::table::{
    KAI_NON_PREEMPTIBLE_FROM, KAI_QUEUES, Location, METADATA, Meaning, PRIORITY_CLASS_LABEL,
    kai_class,
};
use crate::json::labels_in;
use crate::syntax::{check_key, check_name, quoted};
use crate::typed::entry;

/// An object's labels and annotations, with Berth's equivalent added for each one that belongs to
/// another scheduler.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub labels: Labels,
    pub annotations: Labels,
    /// The class's name, and its value if the class is built into KAI.
    pub priority_class: Option<(String, Option<i32>)>,
    /// The queue is named by a convention under which a Job is not a gang.
    pub has_independent_pods: bool,
    /// The metadata states the gang's size, with no PodGroup or QueueBinding.
    pub declares_gang: bool,
    /// The queue is named by KAI's label, so KAI's priority rules apply.
    pub is_of_kai: bool,
    /// The pod belongs to a Deployment.
    pub is_service: bool,
    /// The fields of hard constraints that cannot be honoured.
    pub unsupported: Vec<String>,
    pub warnings: Vec<FieldError>,
}

/// Some schedulers take any text as a gang's name.
pub fn gang_name(text: &str) -> String {
    match check_name("", text) {
        Ok(()) => text.to_owned(),
        Err(_) => format!("gang-{}", hex::encode(&Sha256::digest(text)[..8])),
    }
}

impl Metadata {
    pub fn new(labels: Labels, annotations: Labels, manifest: &Value) -> Result<Self, FieldError> {
        let mut metadata = Self { labels, annotations, ..Self::default() };
        for (location, key, meaning) in METADATA {
            let text = match location {
                Location::Label => metadata.labels.get(*key).map(String::as_str),
                Location::Annotation => metadata.annotations.get(*key).map(String::as_str),
                Location::Field => manifest.pointer(key).and_then(Value::as_str),
            };
            let Some(text) = text.filter(|text| !text.is_empty()).map(str::to_owned) else {
                continue;
            };
            let field = match location {
                Location::Label => entry("metadata.labels", key),
                Location::Annotation => entry("metadata.annotations", key),
                Location::Field => key[1..].replace('/', "."),
            };
            metadata.apply(*meaning, &field, text)?;
        }
        metadata.is_of_kai = KAI_QUEUES.iter().any(|key| metadata.labels.contains_key(*key));
        Ok(metadata)
    }

    /// Reads an object's metadata without checking the syntax, as suits one from an API server.
    pub fn of(manifest: &Value) -> Result<Self, FieldError> {
        let labels = labels_in(&manifest["metadata"]["labels"]);
        let annotations = labels_in(&manifest["metadata"]["annotations"]);
        Self::new(labels, annotations, manifest)
    }

    fn apply(&mut self, meaning: Meaning, field: &str, text: String) -> Result<(), FieldError> {
        let count = || match text.trim().parse::<u32>() {
            Ok(count @ 1..) => Ok(count),
            _ => Err(FieldError::new(
                field,
                format!("{} is not a whole number above 0", quoted(&text)),
            )),
        };
        match meaning {
            Meaning::GangQueue => self.default_label(names::QUEUE_LABEL, text),
            Meaning::Queue => {
                self.has_independent_pods |= self.queue().is_none();
                self.default_label(names::QUEUE_LABEL, text);
            }
            Meaning::Gang => self.default_label(names::BINDING_LABEL, gang_name(&text)),
            Meaning::Role => self.default_label(names::ROLE_LABEL, text.to_lowercase()),
            Meaning::GangSize => {
                self.default_annotation(names::MIN_MEMBER, count()?.to_string());
                self.declares_gang = true;
            }
            Meaning::RequiredTopology => {
                check_key(field, &text)?;
                self.default_annotation(names::REQUIRED_TOPOLOGY, text);
            }
            Meaning::PreferredTopology => {
                check_key(field, &text)?;
                self.default_annotation(names::PREFERRED_TOPOLOGY, text);
            }
            Meaning::PriorityClass => {
                self.priority_class.get_or_insert((text, None));
            }
            Meaning::Preemptible(yes, no) if text == yes || text == no => {
                self.default_label(names::PREEMPTIBLE_LABEL, (text == yes).to_string());
            }
            Meaning::Preemptible(yes, no) => {
                return Err(FieldError::new(
                    field,
                    format!("is {}, not {yes:?} or {no:?}", quoted(&text)),
                ));
            }
            Meaning::MaxRunSeconds => {
                self.default_annotation(names::DURATION, format!("{}s", count()?));
                self.warnings
                    .push(FieldError::new(field, "is taken as its duration, and is not enforced"));
            }
            Meaning::Models => self.default_annotation(names::GPU_MODELS, text),
            Meaning::ExcludedModels => self.default_annotation(names::NOT_GPU_MODELS, text),
            Meaning::Unsupported(harmless) if text == harmless => {}
            Meaning::Unsupported(_) => self.unsupported.push(field.to_owned()),
            Meaning::Ignored(why) => {
                self.warnings.push(FieldError::new(field, format!("is ignored: {why}")))
            }
        }
        Ok(())
    }

    /// Gives a pod of KAI's the value of a built-in class, which is also its default. Call this
    /// once the owners' metadata is inherited.
    pub fn apply_kai_classes(&mut self, of_spec: Option<&str>) {
        let given = self.priority_class.as_ref().map(|(name, _)| name.as_str());
        let default = if self.is_service { "inference" } else { "train" };
        let name = given.or(of_spec.filter(|name| !name.is_empty())).unwrap_or(default);
        if let Some(value) = kai_class(name).filter(|_| self.is_of_kai) {
            self.priority_class = Some((name.to_owned(), Some(value)));
        }
    }

    /// The labels that give a pod this priority, and KAI's rules if they apply.
    pub fn priority_labels(&self) -> Labels {
        let class =
            self.priority_class.iter().map(|(class, _)| (PRIORITY_CLASS_LABEL, class.as_str()));
        let queue = self.queue().filter(|_| self.is_of_kai).map(|queue| (KAI_QUEUES[0], queue));
        class.chain(queue).map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    /// The priority from which the pod is never evicted.
    pub fn non_preemptible_from(&self) -> Option<i32> {
        (self.is_of_kai && !self.labels.contains_key(names::PREEMPTIBLE_LABEL))
            .then_some(KAI_NON_PREEMPTIBLE_FROM)
    }

    /// Sets a label, unless the label has a value already.
    fn default_label(&mut self, key: &str, value: String) {
        if names::label(&self.labels, key).is_none() {
            self.labels.insert(key.to_owned(), value);
        }
    }

    /// Sets an annotation, unless the annotation is present already.
    fn default_annotation(&mut self, key: &str, value: String) {
        self.annotations.entry(key.to_owned()).or_insert(value);
    }

    pub fn queue(&self) -> Option<&str> {
        names::label(&self.labels, names::QUEUE_LABEL)
    }

    pub fn binding(&self) -> Option<&str> {
        names::label(&self.labels, names::BINDING_LABEL)
    }

    pub(crate) const INHERITED_LABELS: [&str; 6] = [
        names::QUEUE_LABEL,
        names::BINDING_LABEL,
        names::ROLE_LABEL,
        names::PREEMPTIBLE_LABEL,
        names::MOVABLE_LABEL,
        names::RESERVATION_LABEL,
    ];

    /// Fills in whatever is unset from an owner's metadata.
    pub fn inherit(&mut self, owner: &Self) {
        for key in Self::INHERITED_LABELS {
            if let Some(value) = owner.labels.get(key) {
                self.default_label(key, value.clone());
            }
        }
        for key in
            [names::DURATION, names::CHECKPOINT_EVERY, names::GPU_MODELS, names::NOT_GPU_MODELS]
        {
            if let Some(value) = owner.annotations.get(key) {
                self.default_annotation(key, value.clone());
            }
        }
        self.priority_class = self.priority_class.take().or_else(|| owner.priority_class.clone());
        self.is_of_kai |= owner.is_of_kai;
        self.is_service |= owner.is_service;
        self.unsupported
            .extend(owner.unsupported.iter().map(|field| format!("its owner's {field}")));
    }
}
