//! Refuses a RabbitMQ older than 3.10, which would accept our queues but could lose their dead letters.
//!
//! RabbitMQ states its version in its first frame, `connection.start`, which lapin reads but does not expose. So this
//! module opens a connection of its own, just to read that frame.

use futures_util::{AsyncReadExt, AsyncWriteExt};
use lapin::protocol::connection::AMQPMethod;
use lapin::protocol::{AMQPClass, parse_class};
use lapin::tcp::AMQPUriTcpExt;
use lapin::uri::AMQPUri;

use super::nodes::Nodes;
use crate::domain::fault::{Fault, Result};

const OLDEST_SUPPORTED: [u32; 2] = [3, 10];
const PROTOCOL_HEADER: &[u8] = b"AMQP\x00\x00\x09\x01";
const METHOD_ON_CHANNEL_0: [u8; 3] = [1, 0, 0];
/// The largest frame that may be sent before both sides have negotiated a size.
const LARGEST_FRAME: u32 = 8192;

pub async fn require(nodes: &Nodes) -> Result<()> {
    match nodes.first_available(stated_version).await? {
        (node, Some(version)) if is_too_old(&version) => Err(Fault::blocked(format!(
            "RabbitMQ at {} is {version}, older than 3.10, the oldest supported",
            nodes.address(node)
        ))),
        _ => Ok(()),
    }
}

/// Returns the version that the server states, or `None` if the server does not call itself RabbitMQ. Such a server is
/// left for the real connection to accept or refuse.
async fn stated_version(uri: AMQPUri) -> lapin::Result<Option<String>> {
    let mut stream = uri.connect_async(&lapin::runtime::default_runtime()?).await?;
    stream.write_all(PROTOCOL_HEADER).await?;
    stream.flush().await?;
    let mut header = [0; 7];
    stream.read_exact(&mut header).await?;
    // A frame's header has its type (1 byte), its channel (2 bytes) and its size (4 bytes).
    let [type_and_channel @ .., a, b, c, d] = header;
    let size = u32::from_be_bytes([a, b, c, d]);
    if type_and_channel != METHOD_ON_CHANNEL_0 || size > LARGEST_FRAME {
        return Ok(None);
    }
    let mut frame = vec![0; size as usize];
    stream.read_exact(&mut frame).await?;
    let Ok((_, AMQPClass::Connection(AMQPMethod::Start(start)))) = parse_class(frame.as_slice()) else {
        return Ok(None);
    };
    let property = |name| Some(start.server_properties.inner().get(name)?.as_long_string()?.to_string());
    Ok(property("version").filter(|_| property("product").as_deref() == Some("RabbitMQ")))
}

fn is_too_old(version: &str) -> bool {
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    numbers.first_chunk().is_some_and(|release| *release < OLDEST_SUPPORTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers_and_an_unreadable_one_passes() {
        assert!(["3.9.29", "3.8.0-rc.1", "2.11.0"].into_iter().all(is_too_old));
        assert!(!["3.10.0", "3.13.7+1", "4.0.1", "10.0.0", "", "main"].into_iter().any(is_too_old));
    }
}
