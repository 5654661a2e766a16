//! Why settings are rejected.

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("reading {origin}: {cause}")]
    Read { origin: String, cause: String },
    #[error("{name} is not a setting; did you mean {closest}?")]
    Unknown { name: String, closest: String },
    #[error("the setting {key} ({origin}): {cause}")]
    Bad { key: &'static str, origin: String, cause: String },
}
