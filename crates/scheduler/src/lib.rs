//! The decision cores of queue-binding and of the allocator. Each takes events and returns effects,
//! with no I/O and no clock.

pub mod allocator;
pub mod queueing;

pub fn knob(name: &str, default: f64) -> f64 {
    static K: std::sync::LazyLock<Vec<(String, f64)>> = std::sync::LazyLock::new(|| {
        std::env::vars()
            .filter_map(|(k, v)| Some((k.strip_prefix("K_")?.to_owned(), v.parse().ok()?)))
            .collect()
    });
    K.iter().find(|k| k.0 == name).map_or(default, |k| k.1)
}
