//! Replaces values that differ from run to run, and keeps the text between them as it is.

/// In a pattern, `9` stands for a digit and `x` for a hex digit.
const PATTERNS: [(&str, &str); 4] = [
    ("xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx", "<uid>"),
    ("xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx", "<sha256>"),
    ("9999-99-99T99:99:99", "<time>"),
    ("1999999999999", "<epoch-millis>"),
];

fn starts_with_pattern(text: &str, pattern: &str) -> bool {
    let fits = |(byte, wanted): (u8, u8)| match wanted {
        b'9' => byte.is_ascii_digit(),
        b'x' => byte.is_ascii_hexdigit(),
        _ => byte == wanted,
    };
    text.len() >= pattern.len() && text.bytes().zip(pattern.bytes()).all(fits)
}

pub fn redact(text: &str) -> String {
    let mut redacted = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let is_inside_word = redacted.ends_with(char::is_alphanumeric);
        match PATTERNS.iter().find(|(pattern, _)| starts_with_pattern(rest, pattern)) {
            Some(&(pattern, placeholder)) if !is_inside_word => {
                redacted.push_str(placeholder);
                rest = &rest[pattern.len()..];
                if placeholder == "<time>" {
                    // The fraction of a second has no fixed length. The zone after it is kept.
                    rest = rest.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
                }
            }
            _ => {
                redacted.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    redacted
}

#[test]
fn uids_and_times_are_redacted_and_amounts_are_not() {
    let text = "01a2cc34-07bc-7514-9ae6-37d0313ed690-0 2026-12-31T13:04:53.699+00:00 1798722293698 4294967296";
    assert_eq!(redact(text), "<uid>-0 <time>+00:00 <epoch-millis> 4294967296");
}
