//! A loopback link with a delay and no limit on its rate.

use std::time::Duration;

use anyhow::Result;
use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;
use triggerd::transport::Address;

const READ_BYTES: usize = 256 << 10;

pub struct SlowLink {
    pub address: Address,
    _accepting: AbortOnDropHandle<Result<()>>,
}

impl SlowLink {
    pub async fn to(target: &Address, round_trip: Duration) -> Result<Self> {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").await?, target.to_string());
        let address = Address::Tcp(listener.local_addr()?.to_string());
        let accepting = tokio::spawn(async move {
            let mut directions = JoinSet::new();
            loop {
                let (client, server) =
                    (listener.accept().await?.0, TcpStream::connect(&target).await?);
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                let (client, server) = (client.into_split(), server.into_split());
                directions.spawn(carry(client.0, server.1, round_trip / 2));
                directions.spawn(carry(server.0, client.1, round_trip / 2));
            }
        });
        Ok(Self { address, _accepting: AbortOnDropHandle::new(accepting) })
    }
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) -> Result<()> {
    // HTTP/2's windows bound it.
    let (depart, mut travelling) = mpsc::unbounded_channel();
    let reading = async move {
        loop {
            let mut data = BytesMut::with_capacity(READ_BYTES);
            if from.read_buf(&mut data).await? == 0 {
                return anyhow::Ok(());
            }
            depart.send((Instant::now() + delay, data))?;
        }
    };
    let writing = async {
        while let Some((due, data)) = travelling.recv().await {
            sleep_until(due).await;
            to.write_all(&data).await?;
        }
        Ok(())
    };
    tokio::try_join!(reading, writing).map(drop)
}
