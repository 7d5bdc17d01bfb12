//! `freshtls demo` as an example, which shares its build with `cargo test`.
//!
//! `cargo run --example demo`

#[path = "../src/bin/freshtls/demo.rs"]
mod demo;
#[expect(dead_code, reason = "the rest is for the other commands")]
#[path = "../src/bin/freshtls/process.rs"]
mod process;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    demo::run().await.unwrap_or_else(process::Failure::report)
}
