//! Builds JSON values under the limits on size and nesting, so that a small file of aliases cannot
//! grow without bound. A List's items are taken one at a time, and never held as one tree.

use berth_model::limits;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// One document of a file.
#[derive(Default)]
pub struct TopLevel {
    /// Everything but the items.
    pub value: Value,
    /// Each item as JSON, if the document is a List or an array.
    pub items: Option<Vec<String>>,
}

impl<'de> Deserialize<'de> for TopLevel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut items = None;
        let mut bytes = 0;
        let value = Bounded { bytes: &mut bytes, depth: 0, items: Some(&mut items) }
            .deserialize(deserializer)?;
        Ok(Self { value, items })
    }
}

struct Bounded<'a> {
    bytes: &'a mut usize,
    depth: usize,
    /// Set where a sequence would be a list of objects.
    items: Option<&'a mut Option<Vec<String>>>,
}

impl Bounded<'_> {
    fn spend<E: Error>(&mut self, bytes: usize) -> Result<(), E> {
        *self.bytes += bytes + 1;
        if *self.bytes > limits::OBJECT_BYTES {
            return Err(E::custom(limits::object_too_large()));
        }
        if self.depth > limits::NESTING {
            return Err(E::custom(format!(
                "an object is nested more than {} deep",
                limits::NESTING
            )));
        }
        Ok(())
    }

    fn scalar<E: Error>(mut self, value: impl Into<Value>) -> Result<Value, E> {
        let value = value.into();
        self.spend(value.as_str().map_or(1, |text| text.len() + 2))?;
        Ok(value)
    }

    fn child(&mut self, is_items: bool) -> Bounded<'_> {
        let items = self.items.as_deref_mut().filter(|_| is_items);
        Bounded { bytes: self.bytes, depth: self.depth + 1, items }
    }
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        self.scalar(())
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        self.scalar(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Value, A::Error> {
        self.spend(1)?;
        let Some(items) = self.items else {
            let mut values = Vec::new();
            while let Some(value) = sequence.next_element_seed(self.child(false))? {
                values.push(value);
            }
            return Ok(values.into());
        };
        let items = items.insert(Vec::new());
        let mut total = 0;
        while let Some(item) =
            sequence.next_element_seed(Bounded { bytes: &mut 0, depth: 0, items: None })?
        {
            let json = item.to_string();
            total += json.len();
            items.push(json);
            super::check_totals(items.len(), total).map_err(Error::custom)?;
        }
        Ok(Value::Null)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        self.spend(1)?;
        let mut map = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.spend(key.len() + 2)?;
            let is_items = self.depth == 0 && key == "items";
            let value = entries.next_value_seed(self.child(is_items))?;
            match map.entry(key) {
                serde_json::map::Entry::Vacant(slot) => slot.insert(value),
                serde_json::map::Entry::Occupied(slot) => {
                    return Err(Error::custom(format!("the key {:?} is given twice", slot.key())));
                }
            };
        }
        Ok(map.into())
    }
}
