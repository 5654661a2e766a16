//! A batch script's first line, and its `#SBATCH` lines.

const MARK: &[u8] = b"#SBATCH";

/// The words of one `#SBATCH` line.
#[derive(Debug, PartialEq)]
pub struct Directive {
    /// From 1.
    pub line: usize,
    pub words: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Directives {
    pub read: Vec<Directive>,
    /// The lines that look like directives, but are indented or follow a command.
    pub ignored: Vec<usize>,
}

/// Refuses what could not be run.
pub fn check_script(script: &[u8]) -> Result<(), &'static str> {
    if script.trim_ascii().is_empty() {
        Err("it is empty")
    } else if script.starts_with(b"\xff\xfe") || script.starts_with(b"\xfe\xff") {
        Err("it is saved as UTF-16; save it as UTF-8")
    } else if script.starts_with("\u{feff}".as_bytes()) {
        Err("it begins with a byte order mark; save it as UTF-8 without one")
    } else if !script.starts_with(b"#!") {
        Err("its first line must be #! and an interpreter, such as #!/bin/sh")
    } else if script.contains(&0) {
        Err("it holds a NUL character")
    } else if script.windows(2).any(|pair| pair == b"\r\n")
        || (script.contains(&b'\r') && !script.contains(&b'\n'))
    {
        Err("it has DOS or Mac line breaks; save it with Unix ones, as dos2unix does")
    } else {
        Ok(())
    }
}

/// The interpreter and its one argument, as Linux reads them from the first line.
pub fn interpreter(script: &[u8]) -> Vec<String> {
    let line = script.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let line = String::from_utf8_lossy(line.get(2..).unwrap_or_default());
    line.trim().splitn(2, [' ', '\t']).map(|word| word.trim().to_owned()).collect()
}

/// Quotes group, a backslash keeps the next character from being a quote or a comment's start, and
/// nothing is expanded.
pub fn split(line: &[u8]) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut word: Option<Vec<u8>> = None;
    let mut quote = None;
    let mut bytes = line.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => {
                let kept = bytes.next_if(|next| quote.is_some() || !next.is_ascii_whitespace());
                word.get_or_insert_default().extend(kept);
            }
            (_, Some(open)) if byte == open => quote = None,
            (b'"' | b'\'', None) => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    if let Some(open) = quote {
        return Err(format!("a {} is not closed", char::from(open)));
    }
    let text = |word| {
        String::from_utf8(word).or(Err("it is not UTF-8; save the script as UTF-8".to_owned()))
    };
    words.into_iter().chain(word).map(text).collect()
}

/// The error has the number of its line.
pub fn read(script: &[u8]) -> Result<Directives, (usize, String)> {
    let mut directives = Directives::default();
    let mut has_met_command = false;
    for (text, line) in script.split(|byte| *byte == b'\n').zip(1..) {
        let trimmed = text.trim_ascii();
        match text.strip_prefix(MARK) {
            Some(rest) if !has_met_command => {
                let words = split(rest).map_err(|cause| (line, cause))?;
                directives.read.push(Directive { line, words });
            }
            _ if trimmed.starts_with(MARK) => directives.ignored.push(line),
            _ => has_met_command |= !trimmed.is_empty() && !trimmed.starts_with(b"#"),
        }
    }
    Ok(directives)
}
