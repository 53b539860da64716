//! Tests of the diagnostic commands, each against a real fault.

mod doctor;
mod mesh;
mod metrics;
mod networks;
mod trace;

use anyhow::{Context, Result, ensure};
use selvedge_lab::Host;
use serde_json::Value;

use crate::Test;

pub fn tests() -> Vec<Test> {
    [mesh::tests(), trace::tests(), networks::tests(), doctor::tests(), metrics::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// A command's output and exit status.
pub struct CommandOutput {
    pub text: String,
    code: i32,
}

impl CommandOutput {
    /// Runs `line` with `shell`, which decides where it runs.
    pub fn with_shell(shell: impl FnOnce(&str) -> Result<String>, line: &str) -> Result<Self> {
        let text = shell(&format!("{line} 2>&1 && echo 0 || echo $?"))?;
        let (text, code) =
            text.trim_end().rsplit_once('\n').with_context(|| format!("`{line}` prints nothing"))?;
        Ok(Self { text: text.into(), code: code.parse()? })
    }

    pub fn on(host: &Host, line: &str) -> Result<Self> {
        Self::with_shell(|line| host.namespace.run(host.command("sh").args(["-c", line]), b""), line)
    }

    /// Checks the exit status, and that the output contains each phrase, possibly wrapped. Also checks that only
    /// commands and single long words exceed 80 columns.
    pub fn expect(self, code: i32, words: &[&str]) -> Result<Self> {
        let text = &self.text;
        let flat = Vec::from_iter(self.text.split_whitespace()).join(" ");
        ensure!(self.code == code, "it ends with {}, not {code}:\n{text}", self.code);
        for words in words.iter() {
            flat.contains(words).then_some(()).with_context(|| format!("{words:?} is not in:\n{text}"))?;
        }
        let is_exempt = |line: &str| {
            ["error:", "nsenter ", "nft ", "iptables", "modprobe ", "ip neigh ", "bridge fdb "]
                .iter()
                .any(|marker| line.contains(marker))
                || line.split_whitespace().any(|word| word.len() > 60)
        };
        ensure!(
            text.lines().all(|line| line.chars().count() <= 80 || is_exempt(line) || text.starts_with('{')),
            "it is too wide:\n{text}"
        );
        Ok(self)
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.text).with_context(|| self.text.clone())
    }

    /// Runs the commands that the doctor's findings recommend.
    pub fn run_fixes(&self, shell: impl Fn(&str) -> Result<String>) -> Result<()> {
        let findings = self.json()?["findings"].take();
        let lines = findings
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|finding| finding["mend"].as_array().into_iter().flatten());
        lines.filter_map(Value::as_str).try_for_each(|line| shell(line).map(drop))
    }
}
