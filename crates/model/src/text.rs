//! Text that comes from outside.

/// Text from a node or a plugin, made safe to store and to show.
pub fn sanitize(text: &str) -> String {
    const CHARACTERS_MAX: usize = 1000;
    text.chars().take(CHARACTERS_MAX).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
