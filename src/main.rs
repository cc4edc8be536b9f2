//! The `tenant-purge` command.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    tenant_purge::run().await
}
