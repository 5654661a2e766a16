//! Kubernetes quantities, read exactly.

use std::str::FromStr;

/// A non-negative amount in millionths, rounded up, so that nothing positive becomes zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    micros: i128,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("is not a quantity; write a number with an optional suffix, such as 500m, 2 or 16Gi")]
    Malformed,
    #[error("is negative")]
    Negative,
    #[error("is too large; the most is 1e24")]
    TooLarge,
}

/// 1e24 units: a hundred million of these still add up within an `i128`.
const MICROS_MAX: i128 = 10_i128.pow(30);
/// Digits past these only round up; more could overflow when scaled by `Ei`.
const SIGNIFICANT_DIGITS: usize = 20;

impl Quantity {
    pub fn micros(self) -> i128 {
        self.micros
    }

    pub fn millis(self) -> i128 {
        div_ceil(self.micros, 1000)
    }

    pub fn units(self) -> i128 {
        div_ceil(self.micros, 1_000_000)
    }

    pub fn is_whole(self) -> bool {
        self.micros % 1_000_000 == 0
    }
}

fn div_ceil(amount: i128, by: i128) -> i128 {
    amount / by + i128::from(amount % by > 0)
}

/// A suffix as (power of ten, power of two).
fn scale_of(suffix: &str) -> Result<(i64, u32), QuantityError> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    if let Some(step) = DECIMAL.iter().position(|known| *known == suffix) {
        return Ok((3 * step as i64 - 9, 0));
    }
    if let Some(step) = BINARY.iter().position(|known| *known == suffix) {
        return Ok((0, 10 * (step as u32 + 1)));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i32>().ok());
    exponent.map(|exponent| (exponent.into(), 0)).ok_or(QuantityError::Malformed)
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(QuantityError::Malformed);
        }
        let (tens, twos) = scale_of(suffix)?;

        let mut exponent = tens + 6 - fraction.len() as i64;
        let mut mantissa = 0_i128;
        let mut dropped_any = false;
        let digits = whole.bytes().chain(fraction.bytes()).skip_while(|digit| *digit == b'0');
        for (position, digit) in digits.enumerate() {
            if position < SIGNIFICANT_DIGITS {
                mantissa = mantissa * 10 + i128::from(digit - b'0');
            } else {
                exponent += 1;
                dropped_any |= digit != b'0';
            }
        }
        if mantissa == 0 {
            return Ok(Self::default());
        }
        if text.starts_with('-') {
            return Err(QuantityError::Negative);
        }

        let mantissa = (mantissa + i128::from(dropped_any)) << twos;
        let power = u32::try_from(exponent.abs()).ok().and_then(|e| 10_i128.checked_pow(e));
        let micros = if exponent >= 0 {
            power.and_then(|power| mantissa.checked_mul(power))
        } else {
            Some(power.map_or(1, |power| div_ceil(mantissa, power)))
        };
        let micros = micros.filter(|micros| *micros <= MICROS_MAX);
        micros.map(|micros| Self { micros }).ok_or(QuantityError::TooLarge)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::amounts::format_amount;
    use crate::names;

    fn millis(text: &str) -> Result<i128, QuantityError> {
        text.parse().map(Quantity::millis)
    }

    #[test]
    fn reads_every_notation() {
        let cases = [
            ("0", 0),
            ("-0", 0),
            ("1", 1000),
            ("+.5", 500),
            ("5.", 5000),
            ("100m", 100),
            ("2k", 2_000_000),
            ("1.5Gi", 1_610_612_736_000),
            ("12e2", 1_200_000),
            ("1E3", 1_000_000),
            ("1E", 10_i128.pow(21)),
            ("8Ei", (1 << 63) * 1000),
            ("0.1000000000000000000000000000001", 101),
        ];
        for (text, expected) in cases {
            assert_eq!(millis(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn nothing_positive_becomes_zero() {
        for text in ["1n", "1e-300", "0.000000000000000000000000000000000000000000001"] {
            assert_eq!(millis(text), Ok(1), "{text}");
        }
    }

    #[test]
    fn refuses_what_it_cannot_hold() {
        for text in ["", ".", "1.2.3", "1 Gi", "1GB", "Gi", "1e", "0x10", "1,5", "--1", "１"] {
            assert_eq!(millis(text), Err(QuantityError::Malformed), "{text}");
        }
        assert_eq!(millis("-1m"), Err(QuantityError::Negative));
        for text in ["1e25", "1e2147483647", "999999999999999999999999Ei"] {
            assert_eq!(millis(text), Err(QuantityError::TooLarge), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn printed_amounts_read_back(amount in 0..i64::MAX, shift in 0..63) {
            let amount = i128::from(amount >> shift << shift);
            let read = |name| format_amount(name, amount).parse::<Quantity>().unwrap();
            prop_assert_eq!(read(names::CPU).millis(), amount);
            prop_assert_eq!(read(names::MEMORY).units(), amount);
            prop_assert_eq!(read(names::GPU).micros(), amount);
        }
    }
}
