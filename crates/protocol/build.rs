//! Compiles the protocol's definition, without needing `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .type_attribute("Position", "#[derive(serde::Serialize, serde::Deserialize)]")
        .compile_fds(protox::compile(["control.proto"], ["proto"])?)?;
    Ok(())
}
