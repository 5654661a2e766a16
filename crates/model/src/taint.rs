//! Taints of nodes and devices, and the tolerations that let a pod use them.

use serde::{Deserialize, Serialize};

use crate::labels::compare_numbers;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: TaintEffect,
}

impl std::fmt::Display for Taint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{:?}", self.key, self.value, self.effect)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TolerationOperator {
    Equal,
    Exists,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Toleration {
    /// Empty for every key.
    pub key: String,
    pub operator: TolerationOperator,
    pub value: String,
    /// `None` for every effect.
    pub effect: Option<TaintEffect>,
}

impl Taint {
    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        tolerations.iter().any(|each| each.tolerates(&self.key, &self.value, self.effect))
    }
}

impl Toleration {
    pub(crate) fn tolerates(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        let order = || compare_numbers(value, &self.value);
        (self.key.is_empty() || self.key == key)
            && self.effect.is_none_or(|tolerated| tolerated == effect)
            && match self.operator {
                TolerationOperator::Exists => true,
                TolerationOperator::Equal => self.value == value,
                TolerationOperator::Gt => order().is_some_and(|order| order.is_gt()),
                TolerationOperator::Lt => order().is_some_and(|order| order.is_lt()),
            }
    }
}
