//! `freshtls demo` as an example, which shares its build with `cargo test`.
//!
//! `cargo run --example demo`

fn main() -> std::process::ExitCode {
    freshtls::main(["freshtls", "demo"].map(Into::into))
}
