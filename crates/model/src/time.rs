//! Time, as the decision cores know it.

/// A moment or a span, in milliseconds. A live cluster counts from 1970 by its database's clock,
/// and a simulation from its start.
pub type Millis = u64;

/// The two largest units, as kubectl shows an age.
pub fn format_span(seconds: f64) -> String {
    let whole = seconds as u64;
    let two = |large: u64, large_unit, small: u64, small_unit| match whole % large / small {
        0 => format!("{}{large_unit}", whole / large),
        rest => format!("{}{large_unit}{rest}{small_unit}", whole / large),
    };
    match whole {
        0..120 => format!("{}s", (seconds * 100.0).round() / 100.0),
        120..3600 => two(60, 'm', 1, 's'),
        3600..172_800 => two(3600, 'h', 60, 'm'),
        _ => two(86_400, 'd', 3600, 'h'),
    }
}
