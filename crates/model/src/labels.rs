//! Labels of objects.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;
