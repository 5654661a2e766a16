//! Other schedulers' manifests, read in Berth's terms. [`table`] lists all that is understood.

mod kinds;
mod shares;
mod table;

use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::names;
use serde_json::Value;
use sha2::{Digest, Sha256};

pub use self::kinds::{adopt, group_of};
pub use self::shares::{Swap, in_berths_resources, is_gpu_resource};
pub use self::table::KUEUE_QUEUE;
use self::table::{KAI_CLASSES, KAI_QUEUES, METADATA, Meaning, Place};
use crate::decode::{check_key, check_name, entry, quoted};

/// An object's labels and annotations, with Berth's own added for what other schedulers' say.
#[derive(Clone, Debug, Default)]
pub struct Said {
    pub labels: Labels,
    pub annotations: Labels,
    /// With its value, if it is one of KAI's own.
    pub priority_class: Option<(String, Option<i32>)>,
    /// Its queue is named in a way that does not make a Job a gang.
    pub is_loose: bool,
    /// It gives the size of its gang itself, with no object for that.
    pub declares_gang: bool,
    /// The fields of hard constraints that cannot be honoured.
    pub unsupported: Vec<String>,
    pub warnings: Vec<FieldError>,
}

/// Some schedulers take any text as a gang's name.
fn gang_name(text: &str) -> String {
    match check_name("", text) {
        Ok(()) => text.to_owned(),
        Err(_) => format!("gang-{}", hex::encode(&Sha256::digest(text)[..8])),
    }
}

impl Said {
    pub fn new(labels: Labels, annotations: Labels, manifest: &Value) -> Result<Self, FieldError> {
        let mut said = Self { labels, annotations, ..Self::default() };
        for (place, key, meaning) in METADATA {
            let text = match place {
                Place::Label => said.labels.get(*key).map(String::as_str),
                Place::Annotation => said.annotations.get(*key).map(String::as_str),
                Place::Field => manifest.pointer(key).and_then(Value::as_str),
            };
            let Some(text) = text.filter(|text| !text.is_empty()).map(str::to_owned) else {
                continue;
            };
            let field = match place {
                Place::Label => entry("metadata.labels", key),
                Place::Annotation => entry("metadata.annotations", key),
                Place::Field => key[1..].replace('/', "."),
            };
            said.take_in(*meaning, &field, text)?;
        }
        if KAI_QUEUES.iter().any(|key| said.labels.contains_key(*key)) {
            said.take_kai_class(manifest);
        }
        Ok(said)
    }

    /// For an object whose metadata has been checked by an API server.
    pub fn of(manifest: &Value) -> Result<Self, FieldError> {
        let [labels, annotations] =
            ["labels", "annotations"].map(|map| labels_in(&manifest["metadata"][map]));
        Self::new(labels, annotations, manifest)
    }

    fn take_in(&mut self, meaning: Meaning, field: &str, text: String) -> Result<(), FieldError> {
        let count = || match text.trim().parse::<u32>() {
            Ok(count @ 1..) => Ok(count),
            _ => Err(FieldError::new(field, format!("{} is not a whole number above 0", quoted(&text)))),
        };
        match meaning {
            Meaning::GangQueue => drop(self.label(names::QUEUE_LABEL, text)),
            Meaning::Queue => self.is_loose |= self.label(names::QUEUE_LABEL, text),
            Meaning::Group => drop(self.label(names::BINDING_LABEL, gang_name(&text))),
            Meaning::GroupSize => {
                self.annotate(names::MIN_MEMBER, count()?.to_string());
                self.declares_gang = true;
            }
            Meaning::RequiredTopology => {
                check_key(field, &text)?;
                self.annotate(names::REQUIRED_TOPOLOGY, text);
            }
            Meaning::PreferredTopology => {
                check_key(field, &text)?;
                self.annotate(names::PREFERRED_TOPOLOGY, text);
            }
            Meaning::PriorityClass => drop(self.priority_class.get_or_insert((text, None))),
            Meaning::Preemptible(yes, no) if text == yes || text == no => {
                self.label(names::PREEMPTIBLE_LABEL, (text == yes).to_string());
            }
            Meaning::Preemptible(yes, no) => {
                return Err(FieldError::new(
                    field,
                    format!("is {}, not {yes:?} or {no:?}", quoted(&text)),
                ));
            }
            Meaning::SecondsAtMost => {
                self.annotate(names::DURATION, format!("{}s", count()?));
                self.warnings
                    .push(FieldError::new(field, "is taken as its duration, and is not enforced"));
            }
            Meaning::Models => self.annotate(names::GPU_MODELS, text),
            Meaning::NotModels => self.annotate(names::NOT_GPU_MODELS, text),
            Meaning::Unsupported(harmless) if text == harmless => {}
            Meaning::Unsupported(_) => self.unsupported.push(field.to_owned()),
            Meaning::Ignored(why) => {
                self.warnings.push(FieldError::new(field, format!("is ignored: {why}")))
            }
        }
        Ok(())
    }

    fn take_kai_class(&mut self, manifest: &Value) {
        let of_spec = || manifest["spec"]["priorityClassName"].as_str();
        let name = self.priority_class.as_ref().map(|(name, _)| name.as_str()).or_else(of_spec);
        if let Some(&(name, value)) = KAI_CLASSES.iter().find(|(own, _)| Some(*own) == name) {
            self.priority_class = Some((name.to_owned(), Some(value)));
            self.label(names::PREEMPTIBLE_LABEL, (value < 100).to_string());
        }
    }

    /// Whether it had none.
    fn label(&mut self, key: &str, value: String) -> bool {
        let is_new = names::label(&self.labels, key).is_none();
        self.labels.extend(is_new.then(|| (key.to_owned(), value)));
        is_new
    }

    fn annotate(&mut self, key: &str, value: String) {
        self.annotations.entry(key.to_owned()).or_insert(value);
    }

    pub fn queue(&self) -> Option<&str> {
        names::label(&self.labels, names::QUEUE_LABEL)
    }

    pub fn binding(&self) -> Option<&str> {
        names::label(&self.labels, names::BINDING_LABEL)
    }

    /// Takes from an owner what it does not say itself.
    pub fn inherit(&mut self, owner: &Self) {
        for key in [names::QUEUE_LABEL, names::BINDING_LABEL, names::PREEMPTIBLE_LABEL] {
            owner.labels.get(key).into_iter().for_each(|value| _ = self.label(key, value.clone()));
        }
        for key in
            [names::DURATION, names::CHECKPOINT_EVERY, names::GPU_MODELS, names::NOT_GPU_MODELS]
        {
            owner
                .annotations
                .get(key)
                .into_iter()
                .for_each(|value| self.annotate(key, value.clone()));
        }
        self.priority_class = self.priority_class.take().or_else(|| owner.priority_class.clone());
        self.unsupported
            .extend(owner.unsupported.iter().map(|field| format!("its owner's {field}")));
    }
}

/// The entries of a JSON map whose values are text.
pub fn labels_in(map: &Value) -> Labels {
    let entries = map.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
}
