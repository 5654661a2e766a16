//! The packing policies, which `planner` implements.

/// The values of the setting `policy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// `room`: keeps the most free capacity usable by the pods that have been arriving.
    #[default]
    Room,
    /// The node with the least left.
    BestFit,
    /// The node with the most left.
    Spread,
    /// Fragmentation gradient descent (Weng et al., USENIX ATC 2023).
    Fgd,
}

impl Policy {
    pub const ALL: [Self; 4] = [Self::Room, Self::BestFit, Self::Spread, Self::Fgd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Room => "room",
            Self::BestFit => "best-fit",
            Self::Spread => "spread",
            Self::Fgd => "fgd",
        }
    }
}

impl std::str::FromStr for Policy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|policy| policy.name() == name).ok_or_else(|| {
            format!(
                "\"{name}\" is not a policy; choose from {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}
