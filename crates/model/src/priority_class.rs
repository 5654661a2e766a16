//! PriorityClasses.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PriorityClass {
    pub value: i32,
    pub global_default: bool,
    #[serde(default)]
    pub never_preempts: bool,
}
