//! Checks all of a backup before any of it is restored.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use selvedge_model::{
    Network, NodeName, ServiceName,
    words::{abridged, quoted},
};
use selvedge_protocol::{
    call::{Declaration, Dump},
    record::{Candidate, Key, NodeRecord, ServiceRecord, WorkloadRecord},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    admin::ADMIN_ID,
    authority::{Authority, SECRETS, Secrets},
    claims::Totals,
};

const ADVICE: &str =
    "nothing was restored; use another backup, or correct this one and delete its \"sha256\" field";

/// Checks every record, and returns the two that every cluster must have.
pub fn check(dump: &Dump) -> Result<(Network, Secrets)> {
    let (Some(network), Some(secrets)) =
        (dump.records.get(&Key::Network.to_string()), dump.records.get(SECRETS))
    else {
        bail!("the backup has no cluster in it");
    };
    // A later release may add fields and records. Without a checksum, though, an unknown name may be a corrupted
    // known one, and a restriction under that name would be ignored.
    let is_strict = dump.sha256.is_none();
    for (key, value) in &dump.records {
        if let Err(reason) = check_record(key, value, is_strict) {
            bail!(
                "the backup's record {} cannot be read ({}); {ADVICE}",
                quoted(key),
                abridged(&format!("{reason:#}"))
            );
        }
    }
    if let Some(written) = dump.sha256 {
        ensure!(
            dump.digest()? == written,
            "the backup is damaged, since its checksum does not match; {ADVICE}"
        );
    }
    Ok((parse(network, false)?, parse(secrets, false)?))
}

fn check_record(key: &str, value: &Value, is_strict: bool) -> Result<()> {
    let kind = key.split_once('/').map_or(key, |(kind, _)| kind);
    match (Key::parse(key), kind) {
        (Some(Key::Network), _) => Ok(parse::<Network>(value, is_strict)?.check()?),
        (Some(Key::Labels(_)), _) => parse::<Vec<Candidate>>(value, is_strict).map(drop),
        (Some(Key::Node(_)), _) => {
            let record: NodeRecord = parse(value, is_strict)?;
            record.node.subnets.first().map(drop).context("it has no subnet")
        }
        (Some(Key::Service(_)), _) => parse::<ServiceRecord>(value, is_strict).map(drop),
        (Some(Key::Workload(..)), _) => parse::<WorkloadRecord>(value, is_strict).map(drop),
        // The parser's own message is dropped, because it could quote part of the private key.
        (None, SECRETS) => parse(value, is_strict)
            .and_then(Authority::new)
            .and_then(|authority| authority.server_config())
            .map(drop)
            .map_err(|_| anyhow!("it is not a certificate, a key and a token")),
        (None, ADMIN_ID | "claim") => parse::<String>(value, is_strict).map(drop),
        (None, "cursor") => parse::<u64>(value, is_strict).map(drop),
        (None, "declarations") => parse::<BTreeMap<String, Vec<Declaration>>>(value, is_strict).map(drop),
        (None, "removed") => parse::<NodeName>(value, is_strict).map(drop),
        (None, "revoked") => parse::<bool>(value, is_strict).map(drop),
        (None, "totals") => parse::<Totals>(value, is_strict).map(drop),
        (None, "waiting-labels") => parse::<Vec<ServiceName>>(value, is_strict).map(drop),
        (None, _) if is_strict => bail!("there is no such kind of record"),
        (None, _) => Ok(()),
    }
}

fn parse<T: DeserializeOwned>(value: &Value, is_strict: bool) -> Result<T> {
    let mut unknown = None;
    let parsed = serde_ignored::deserialize(value, |field| unknown = Some(field.to_string()))?;
    match unknown {
        Some(field) if is_strict => bail!("it has the unknown field {}", quoted(&field)),
        _ => Ok(parsed),
    }
}

#[cfg(test)]
mod tests {
    use selvedge_files::{Stored, samples};

    use super::*;

    fn changed(dump: &Dump, from: &str, to: &str) -> String {
        let text = serde_json::to_string(dump).unwrap();
        assert!(text.contains(from));
        check(&serde_json::from_str(&text.replacen(from, to, 1)).unwrap()).err().unwrap().to_string()
    }

    #[test]
    fn a_backup_without_a_checksum_is_refused_for_any_name_or_value_that_is_unknown() {
        let dump = Dump::load(&samples::path("1/backup.json")).unwrap().unwrap();
        check(&dump).unwrap();
        for (from, to, words) in [
            ("8000:80/tcp", "8000:80/tcq", "\"service/web\""),
            ("source_ranges", "source_rangew", "unknown field \"spec.source_rangew\""),
            ("service/db", "servicd/db", "no such kind"),
            ("BEGIN PRIVATE", "BEGIN PRIVATD", "\"secrets\""),
            ("\"vni\":747", "\"vni\":\"747\"", "\"network\""),
        ] {
            let refusal = changed(&dump, from, to);
            assert!(refusal.contains(words) && refusal.contains("nothing was restored"), "{refusal}");
        }
    }

    #[test]
    fn a_checksum_finds_a_change_that_still_parses() {
        let mut dump = Dump::load(&samples::path("1/backup.json")).unwrap().unwrap();
        dump.records.insert("of-a-later-release".into(), Value::Null);
        dump.sha256 = Some(dump.digest().unwrap());
        check(&dump).unwrap();
        assert!(changed(&dump, "198.18.0.0/16", "198.19.0.0/16").contains("checksum"));
    }
}
