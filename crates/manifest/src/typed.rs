//! Reads a JSON value into a type, naming the path of whatever is wrong or unknown.

use std::cell::RefCell;

use berth_model::error::FieldError;
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Unexpected, Visitor};
use serde_json::Value;

/// Returns the value, and an error for each field that the type does not have.
pub fn typed<'de, T: Deserialize<'de>>(
    value: &'de Value,
) -> Result<(T, Vec<FieldError>), FieldError> {
    let unknown = RefCell::default();
    match T::deserialize(PathDeserializer { value, path: &Path::Root, unknown: &unknown }) {
        Ok(typed) => Ok((typed, unknown.into_inner())),
        Err(Error { path, cause }) => Err(FieldError::new(path.unwrap_or_default(), cause)),
    }
}

/// `; did you mean "x"?`, if one of `known` is close to `word`.
pub fn suggestion<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let word = word.chars().take(100).collect::<String>().to_lowercase();
    // Jaro-Winkler scores a single typo in a short word too low.
    let similarity = |known: &str| match strsim::osa_distance(&word, known) {
        1 => 1.0,
        _ => strsim::jaro_winkler(&word, known),
    };
    let scored = known.map(|known| (similarity(&known.to_lowercase()), known));
    let best = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, known)| format!("; did you mean \"{known}\"?")).unwrap_or_default()
}

/// The path of a map's entry, such as `limits[nvidia.com/gpu]`.
pub fn entry(parent: &str, key: &str) -> String {
    let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    let key: String = key.escape_debug().take(320).collect();
    match (is_plain, parent) {
        (true, "") => key,
        (true, _) => format!("{parent}.{key}"),
        (false, _) => format!("{parent}[{key}]"),
    }
}

enum Path<'a> {
    Root,
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl Path<'_> {
    fn text(&self) -> String {
        match self {
            Path::Root => String::new(),
            Path::Key(parent, key) => entry(&parent.text(), key),
            Path::Index(parent, index) => format!("{}[{index}]", parent.text()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Error {
    path: Option<String>,
    cause: String,
}

impl de::Error for Error {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        Self { path: None, cause: format!("{:.300}", cause.to_string()) }
    }

    fn invalid_type(found: Unexpected, expected: &dyn de::Expected) -> Self {
        let expected = expected.to_string();
        let wanted = match expected.as_str() {
            "i32" | "i64" | "u32" | "u64" => "a whole number",
            "f64" => "a number",
            "a sequence" => "a list",
            "Quantity" => "a quantity",
            "a string" | "a boolean" | "a map" => &expected,
            "IntOrString" => "a whole number or a string",
            "Time" => "a time",
            _ => "a map",
        };
        let (found, is_scalar) = match found {
            Unexpected::Unit => ("nothing".to_owned(), false),
            Unexpected::Seq => ("a list".to_owned(), false),
            Unexpected::Map => ("a map".to_owned(), false),
            scalar => (format!("{:.100}", scalar.to_string()), true),
        };
        let hint = if is_scalar && wanted == "a string" { "; put it in quotes" } else { "" };
        Self::custom(format!("must be {wanted}, but is {found}{hint}"))
    }

    fn invalid_value(found: Unexpected, _: &dyn de::Expected) -> Self {
        Self::custom(format!("{found} is out of range"))
    }

    fn unknown_variant(found: &str, known: &'static [&'static str]) -> Self {
        let known = || known.iter().copied().filter(|name| !name.is_empty());
        let choices = known().collect::<Vec<_>>().join(", ");
        Self::custom(format!("{found:.100?} is not one of {choices}{}", suggestion(found, known())))
    }
}

#[derive(Clone, Copy)]
struct PathDeserializer<'a, 'de> {
    value: &'de Value,
    path: &'a Path<'a>,
    unknown: &'a RefCell<Vec<FieldError>>,
}

impl<'de> PathDeserializer<'_, 'de> {
    fn child<S: DeserializeSeed<'de>>(
        &self,
        seed: S,
        value: &'de Value,
        path: Path,
    ) -> Result<S::Value, Error> {
        let read = seed.deserialize(PathDeserializer { value, path: &path, unknown: self.unknown });
        read.map_err(|error| Error { path: error.path.or_else(|| Some(path.text())), ..error })
    }
}

impl<'de> de::Deserializer<'de> for PathDeserializer<'_, 'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Number(number) => match (number.as_i64(), number.as_u64()) {
                (Some(signed), _) => visitor.visit_i64(signed),
                (_, Some(unsigned)) => visitor.visit_u64(unsigned),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::Array(items) => {
                visitor.visit_seq(Items { parent: self, items: items.iter().enumerate() })
            }
            Value::Object(map) => {
                visitor.visit_map(Entries { parent: self, entries: map.iter(), current: None })
            }
        }
    }

    /// kubectl reads YAML 1.1, where these words are booleans.
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value.as_str().map(str::to_lowercase).as_deref() {
            Some("yes" | "on" | "y" | "true") => visitor.visit_bool(true),
            Some("no" | "off" | "n" | "false") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(BorrowedStrDeserializer::new(<&str>::deserialize(self)?))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.value.is_array() {
            return Err(de::Error::invalid_type(Unexpected::Seq, &"a map"));
        }
        let keys = self.value.as_object().into_iter().flat_map(|map| map.keys());
        for key in keys.filter(|key| !fields.contains(&key.as_str())).take(20) {
            let mut hint = suggestion(key, fields.iter().copied());
            if hint.is_empty() && fields.len() <= 8 {
                hint = format!("; the fields here are {}", fields.join(", "));
            }
            self.unknown.borrow_mut().push(FieldError::new(
                Path::Key(self.path, key).text(),
                format!("unknown field{hint}"),
            ));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq
        tuple tuple_struct map identifier
    }
}

struct Items<'a, 'de> {
    parent: PathDeserializer<'a, 'de>,
    items: std::iter::Enumerate<std::slice::Iter<'de, Value>>,
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let next = self.items.next();
        next.map(|(index, item)| {
            self.parent.child(seed, item, Path::Index(self.parent.path, index))
        })
        .transpose()
    }
}

struct Entries<'a, 'de> {
    parent: PathDeserializer<'a, 'de>,
    entries: serde_json::map::Iter<'de>,
    current: Option<(&'de String, &'de Value)>,
}

impl<'de> de::MapAccess<'de> for Entries<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.current = self.entries.next();
        self.current.map(|(key, _)| seed.deserialize(BorrowedStrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let (key, value) = self.current.take().expect("serde reads a key before its value");
        self.parent.child(seed, value, Path::Key(self.parent.path, key))
    }
}
