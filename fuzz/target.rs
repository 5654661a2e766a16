//! Fuzzes the parser that `PARSER` names. See `scripts/fuzz`.

#![no_main]

mod parsers;

static CHECK: std::sync::LazyLock<parsers::Check> = std::sync::LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    parsers::ALL.iter().find(|(parser, _)| *parser == name).expect("PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
