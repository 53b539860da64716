//! Deserializes values that users may write in more than one form: `80` or `"80"`, a string or a mapping.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use crate::Invalid;

/// A `T` from its short form, a string or a number, or from its `Long` form, a mapping.
pub fn short_or_long<'de, D, T, Long>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = Invalid> + TryFrom<Long, Error = Invalid>,
    Long: Deserialize<'de>,
{
    deserializer.deserialize_any(Either { expected, types: PhantomData })
}

/// Parses a `T` from a string, or from a number's decimal text.
pub fn parsed<'de, D, T>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = Invalid>,
{
    deserializer.deserialize_any(Scalar(expected))?.parse().map_err(de::Error::custom)
}

struct Scalar(&'static str);

impl Visitor<'_> for Scalar {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

struct Either<T, Long> {
    expected: &'static str,
    types: PhantomData<(T, Long)>,
}

impl<'de, T, Long> Visitor<'de> for Either<T, Long>
where
    T: FromStr<Err = Invalid> + TryFrom<Long, Error = Invalid>,
    Long: Deserialize<'de>,
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        Long::deserialize(MapAccessDeserializer::new(map))?.try_into().map_err(de::Error::custom)
    }
}
