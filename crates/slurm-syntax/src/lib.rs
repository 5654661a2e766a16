//! Reads and writes the text that Slurm's commands and files use. Every error is a short cause, to
//! which the caller adds the flag or the field.

pub mod dates;
pub mod directives;
pub mod flags;
pub mod formats;
pub mod host_list;
pub mod ids;
pub mod names;
pub mod patterns;
pub mod requests;
pub mod sizes;
pub mod times;

#[cfg(test)]
mod tests;

/// Unlike `parse`, this takes no sign.
fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// The parts of `text` between separators that are outside brackets.
fn entries(text: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |c: char| {
        is_inside = (is_inside || c == '[') && c != ']';
        !is_inside && (c == ',' || c.is_whitespace())
    };
    text.split(is_separator).filter(|entry| !entry.is_empty())
}
