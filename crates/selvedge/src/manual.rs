//! `selvedge completions` and `selvedge man-pages`. Both are generated from the clap definition.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::output;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct PagesArgs {
    /// Output directory, such as /usr/local/share/man/man1
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn completions(CompletionsArgs { shell }: CompletionsArgs, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "selvedge", &mut script);
    output::print(String::from_utf8(script)?)
}

pub fn pages(PagesArgs { directory }: PagesArgs, command: clap::Command) -> Result<()> {
    selvedge_files::create_directory(&directory, 0o755)?;
    clap_mangen::generate_to(command, &directory)
        .with_context(|| format!("cannot write in {}", directory.display()))
}
