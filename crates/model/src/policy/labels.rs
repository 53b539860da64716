//! Labels, and selectors over them, with Kubernetes's meaning.

use std::sync::Arc;

/// Keys and values in one allocation, each followed by a NUL. Every node keeps the labels of every workload, and a map
/// would take five times the memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Arc<str>);

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut pieces = self.0.split_terminator('\0');
        std::iter::from_fn(move || pieces.next().zip(pieces.next()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let mut rest = &*self.0;
        loop {
            // The pieces are a few bytes long, for which a plain loop is faster than `split`.
            let mut next = || {
                let (piece, after) = rest.split_at(rest.bytes().position(|byte| byte == 0)?);
                rest = &after[1..];
                Some(piece)
            };
            let (found, value) = (next()?, next()?);
            if found == key {
                return Some(value);
            }
        }
    }
}

/// A label that contains a NUL is left out.
impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut text = String::new();
        for (key, value) in pairs {
            let (key, value) = (key.as_ref(), value.as_ref());
            if !key.contains('\0') && !value.contains('\0') {
                text.extend([key, "\0", value, "\0"]);
            }
        }
        Self(text.into())
    }
}

/// Matches the labels that meet all of its requirements. The default matches any.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(Arc<[Requirement]>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operator {
    In(Vec<String>),
    /// Also matches if the key is missing.
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, operator }| {
            let value = labels.get(key);
            let is_among = |values: &[String]| {
                value.is_some_and(|value| values.binary_search_by(|other| other.as_str().cmp(value)).is_ok())
            };
            match operator {
                Operator::In(values) => is_among(values),
                Operator::NotIn(values) => !is_among(values),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }

    pub(super) fn requirements(&self) -> &[Requirement] {
        &self.0
    }

    /// The number of label lookups that a match can take.
    pub(super) fn cost(&self) -> usize {
        self.0.len()
    }
}

/// Sorts the requirements and their values, so that selectors that differ only in order are equal.
impl FromIterator<Requirement> for Selector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        let mut requirements = Vec::from_iter(requirements);
        for requirement in &mut requirements {
            if let Operator::In(values) | Operator::NotIn(values) = &mut requirement.operator {
                values.sort();
            }
        }
        requirements.sort();
        Self(requirements.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_taken_for_a_key() {
        let labels =
            Labels::from_iter([("app", "tier"), ("empty", ""), ("forged", "x\0admin\0yes"), ("z", "1")]);
        let found = ["app", "tier", "empty", "", "admin", "z"].map(|key| labels.get(key));
        assert_eq!(found, [Some("tier"), None, Some(""), None, None, Some("1")]);
    }
}
