//! An API server that is too busy. A real one cannot be made to refuse one particular request, so this one is a stand-in.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivatePkcs8KeyDer};
use selvedge_lab::{DEADLINE, Daemon, Lab};
use selvedge_model::Family::V4;
use serde_json::json;

use crate::{PROGRAM, Test, TestEnv};

pub fn tests() -> Vec<Test> {
    crate::list![a_refused_request_is_repeated_when_the_server_says]
}

/// Each request for Services in the order in which it must come, and the status that it gets.
const SCRIPT: [(&str, u16); 8] = [
    ("page 0", 503),
    ("page 0", 200),
    ("page 1", 429),
    ("page 1", 503),
    ("page 1", 200),
    ("watch", 429),
    ("watch", 429),
    ("watch", 200),
];

fn a_refused_request_is_repeated_when_the_server_says(env: TestEnv) -> Result<()> {
    let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?;
    let (server, node) = (lab.server().clone(), lab.add_host("node")?);
    let certified = rcgen::generate_simple_self_signed([server.addresses[0].to_string()])?;
    fs::write(node.path("ca.crt"), certified.cert.pem())?;
    let kubeconfig = json!({
        "clusters": [{ "name": "lab", "cluster": { "server": "https://198.18.0.1:6443", "certificate-authority": node.path("ca.crt") } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab" } }],
        "current-context": "lab",
    });
    fs::write(node.path("kubeconfig"), kubeconfig.to_string())?;
    let key = PrivatePkcs8KeyDer::from(certified.signing_key.serialize_der());
    let tls = Arc::new(
        ServerConfig::builder_with_provider(selvedge_protocol::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certified.cert.into()], key.into())?,
    );
    let listener = server.namespace.enter(|| TcpListener::bind("0.0.0.0:6443"))?;
    let (requests, received) = mpsc::channel();
    thread::spawn(move || -> Result<()> {
        for socket in listener.incoming() {
            let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls.clone())?, socket?));
            let head = Vec::from_iter(
                stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            requests.send((head.concat(), stream.into_inner(), Instant::now())).ok();
        }
        Ok(())
    });
    let mut agent = node.command(PROGRAM);
    let _agent = Daemon::start(
        &node,
        agent.args(["agent", "--kubernetes", "--kubeconfig"]).arg(node.path("kubeconfig")),
        "log",
    )?;

    let mut unanswered = Vec::new();
    let mut not_before = Instant::now();
    for (expected, code) in SCRIPT {
        let (head, mut stream, arrived) = loop {
            match received.recv_timeout(DEADLINE)? {
                request if request.0.contains("/services?") => break request,
                other => unanswered.push(other),
            }
        };
        let found = [("watch=true", "watch"), ("continue=1", "page 1"), ("", "page 0")];
        let (_, found) = found.into_iter().find(|(sign, _)| head.contains(sign)).unwrap();
        assert_eq!(found, expected);
        assert!(arrived >= not_before, "{found} came {:?} early", not_before - arrived);

        // The delay is only in the header, as when a proxy refuses.
        let body = json!({ "metadata": { "resourceVersion": "5", "continue": if found == "page 0" { "1" } else { "" } } });
        let body = if code == 200 { body.to_string() } else { "too busy".into() };
        not_before = Instant::now() + Duration::from_secs(if code == 200 { 0 } else { 1 });
        let headers = format!("Retry-After: 1\r\nConnection: close\r\nContent-Length: {}", body.len());
        write!(stream, "HTTP/1.1 {code} Status\r\n{headers}\r\n\r\n{body}")?;
        stream.flush()?;
    }
    Ok(())
}
