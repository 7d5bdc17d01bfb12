//! The `freshtls` command.

fn main() -> std::process::ExitCode {
    freshtls::main(std::env::args_os())
}
