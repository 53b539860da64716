//! `selvedge token` and `selvedge rotate-admin`.

use std::{
    str::FromStr,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use selvedge_protocol::call::{JoinToken, RotateAdmin, ShowToken};
use selvedge_server::TOKEN_LIFETIME;

use crate::{connection::ConnectionArgs, output};

#[derive(clap::Args)]
pub struct Args {
    /// Replace the token even if it has not expired. Nodes that have joined are not affected
    #[arg(long)]
    rotate: bool,
    /// Lifetime of the new token, such as 1h, or "never" for no expiry [default: 24h]
    #[arg(long, value_name = "TIME|never", requires = "rotate")]
    lifetime: Option<Lifetime>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub struct RotateAdminArgs {
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// None for a token that does not expire.
#[derive(Clone, Copy)]
pub struct Lifetime(pub Option<Duration>);

impl Default for Lifetime {
    fn default() -> Self {
        Self(Some(TOKEN_LIFETIME))
    }
}

impl FromStr for Lifetime {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        let time = humantime::parse_duration(text)?;
        ensure!(
            time.as_secs() <= 100 * 366 * 24 * 3600,
            "the lifetime is too long; use \"never\" for a token that does not expire"
        );
        Ok(Self(Some(time)))
    }
}

pub async fn run(Args { rotate, lifetime, connection }: Args) -> Result<()> {
    let client = connection.connect().await?;
    let Lifetime(lifetime) = lifetime.unwrap_or_default();
    let mut token = client.call(ShowToken { rotate, lifetime, only_if_expired: false }).await?;
    // A server whose clock is far ahead would make a token that lasts far too long, so both clocks must agree.
    let has_expired_here = expires_at(&token).is_some_and(|end| end <= SystemTime::now());
    if !rotate && has_expired_here {
        token = client.call(ShowToken { rotate: true, lifetime, only_if_expired: true }).await?;
    }
    eprintln!("{}", expiry(&token));
    if token.has_expired && !rotate {
        eprintln!(
            "warning: the server's clock is ahead of this machine's; \
             check both, and run `selvedge token --rotate` for a fresh token"
        );
    }
    output::print(token.token)
}

pub async fn rotate_admin(RotateAdminArgs { connection }: RotateAdminArgs) -> Result<()> {
    connection.connect().await?.call(RotateAdmin {}).await?;
    output::print(
        "Every admin.json and the token were replaced. Each server has the new ones in its state directory.\n\
         Check `selvedge get nodes` and `selvedge get services` for anything that was added with the old credentials.",
    )
}

fn expires_at(token: &JoinToken) -> Option<SystemTime> {
    Some(SystemTime::UNIX_EPOCH + Duration::from_millis(token.expires?.0))
}

pub fn expiry(token: &JoinToken) -> String {
    let Some(end) = expires_at(token) else {
        return "the token does not expire; `selvedge token --rotate` replaces it with one that does".into();
    };
    let verb = if token.has_expired { "expired" } else { "expires" };
    format!("the token {verb} at {}", humantime::format_rfc3339_seconds(end))
}
