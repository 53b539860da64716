//! Fuzzes the parsers: any text is either refused, or parsed to a value that prints and parses back unchanged.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use proptest::{collection::vec, prelude::*, sample::select};
use selvedge_model::{Affinity, Check, FixedBackend, PortMapping, Subnet};

const PIECES: &[&str] = &[
    ":",
    ":",
    "-",
    "/",
    "[",
    "]",
    " ",
    ".",
    "=",
    "+",
    "%",
    "0",
    "1",
    "80",
    "81",
    "65535",
    "65536",
    "99999999999999999999",
    "tcp",
    "UDP",
    "sctp",
    "http",
    "0.0.0.0",
    "10.0.0.1",
    "::",
    "::1",
    "::ffff:1.2.3.4",
    "2001:db8::1",
    "s",
    "ms",
    "h",
    "y",
    "interval=",
    "failures=",
    "é",
    "\0",
    "\u{a0}",
];

fn text() -> impl Strategy<Value = String> {
    vec(select(PIECES), 0..9).prop_map(|pieces| pieces.concat())
}

fn survives<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value), "{text:?} was printed as {value}");
    Some(value)
}

proptest! {
    #[test]
    fn no_text_is_misread(texts in vec(text(), 200)) {
        for text in texts {
            if let Some(mapping) = survives::<PortMapping>(&text) {
                prop_assert!(mapping.pairs().all(|(published, target)| published > 0 && target > 0));
            }
            survives::<Check>(&text);
            survives::<Subnet>(&text);
            survives::<Affinity>(&text);
            _ = text.parse::<FixedBackend>();
        }
    }
}
