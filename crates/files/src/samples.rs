//! Sample files as each release wrote them. Tests use them to check that later releases load them without loss.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Stored, encode};

/// `name` begins with the format's version, as in `1/node.json`.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name)
}

/// Panics if loading and saving the sample loses or changes a value.
pub fn assert_loads_without_loss<T: Stored>(name: &str) {
    let opened = T::load(&path(name)).unwrap().expect("there is no such sample");
    let [before, after] = [std::fs::read(path(name)).unwrap(), encode(&opened).unwrap()]
        .map(|text| serde_json::from_slice::<Value>(&text).unwrap());
    assert!(is_kept(&before, &after), "{name} has become {after:#}");
}

/// Whether `after` has every value of `before`. Objects may gain fields.
pub fn is_kept(before: &Value, after: &Value) -> bool {
    match (before, after) {
        (Value::Object(before), Value::Object(after)) => {
            before.iter().all(|(key, value)| is_kept(value, after.get(key).unwrap_or(&Value::Null)))
        }
        (Value::Array(before), Value::Array(after)) => {
            before.len() == after.len()
                && before.iter().zip(after).all(|(before, after)| is_kept(before, after))
        }
        _ => before == after,
    }
}
