//! Process-wide setup: the async runtime, logging, metrics and signals.

use std::{
    io::{self, IsTerminal},
    net::IpAddr,
};

use anyhow::Result;
use selvedge_listener::bind::Sharing;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

const METRICS_PORT: u16 = 7476;

/// Exits the process when any thread panics. A restarted agent is better than one that has lost a thread.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

/// Limits glibc to one malloc arena. With an arena per thread, the planner could not reuse the memory that a source
/// frees after listing the cluster. Must be called before any thread is started.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointer, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not keep the process from exiting.
    runtime.shutdown_background();
    result
}

#[derive(clap::Args)]
pub struct LogArgs {
    /// Log level: error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

impl LogArgs {
    pub fn start(&self) {
        let format =
            tracing_subscriber::fmt::layer().with_writer(io::stderr).with_ansi(io::stderr().is_terminal());
        let filter = Targets::new().with_target("selvedge", self.log_level).with_default(Level::ERROR);
        tracing_subscriber::registry().with(format.with_target(false)).with(filter).init();
    }
}

#[derive(clap::Args)]
pub struct MetricsArgs {
    /// Address for Prometheus' /metrics, such as 0.0.0.0:7476 [default: disabled]
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics_address: Option<std::net::SocketAddr>,
}

impl MetricsArgs {
    /// Must be called inside the Tokio runtime.
    pub fn start(&self, render: impl Fn() -> Result<String> + Send + Sync + 'static) -> Result<()> {
        self.start_with(None, Sharing::Exclusive, render)
    }

    /// `default_host` is only a default, so a node that cannot listen there still gets its network.
    pub fn start_with(
        &self,
        default_host: Option<IpAddr>,
        sharing: Sharing,
        render: impl Fn() -> Result<String> + Send + Sync + 'static,
    ) -> Result<()> {
        match (self.metrics_address, default_host) {
            (Some(address), _) => selvedge_metrics::serve(address, sharing, render),
            (None, Some(host)) => selvedge_metrics::serve((host, METRICS_PORT).into(), sharing, render)
                .or_else(|error| {
                    tracing::error!("{error:#}");
                    Ok(())
                }),
            (None, None) => Ok(()),
        }
    }
}

/// Resolves on SIGTERM or SIGINT.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping; packets keep flowing");
    })
}
