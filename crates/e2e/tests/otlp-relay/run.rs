//! The tests' relay as a program, for the stand-in Jaeger image: `otlp-relay ADDRESS ZIPKIN-URL`.

mod relay;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, address, zipkin] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: otlp-relay ADDRESS ZIPKIN-URL")
    };
    let zipkin = zipkin.clone();
    let routes = relay::routes(move |spans| relay::forward(&zipkin, spans));
    Ok(axum::serve(tokio::net::TcpListener::bind(address).await?, routes).await?)
}
