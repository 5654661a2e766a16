//! Labels of objects.

pub type Labels = std::collections::BTreeMap<String, String>;
