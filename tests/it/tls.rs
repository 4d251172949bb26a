//! TLS to both services, under a private CA.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{
    events::app,
    process::free_port,
    services::{Mongo, Provider, Rabbit},
    site::{Site, beside_others},
};

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn both_services_are_reached_over_tls_and_only_under_their_ca() {
    let (_turn, mut site) = (beside_others().await, Site::embedded());
    let (ca, key) = (authority("ours"), KeyPair::generate().unwrap());
    let certificate =
        CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &ca).unwrap();
    let files =
        vec![("ca.pem", ca.pem()), ("server.pem", certificate.pem() + &key.serialize_pem())];
    let (ours, theirs) =
        (site.write("ca.pem", ca.pem()), site.write("other.pem", authority("theirs").pem()));

    let arguments = [
        "--replSet",
        "rs0",
        "--tlsMode",
        "requireTLS",
        "--tlsCertificateKeyFile",
        "{dir}/server.pem",
        "--tlsCAFile",
        "{dir}/ca.pem",
        "--tlsAllowConnectionsWithoutCertificates",
    ];
    let mut mongo = Mongo::launch(Provider::chosen(), &arguments, files.clone()).await;
    mongo.options = format!("&tls=true&tlsCAFile={ours}");
    let port = free_port();
    let settings = format!(
        "listeners.ssl.1 = {}:{port}\nssl_options.cacertfile = {{dir}}/ca.pem\nssl_options.certfile = {{dir}}/server.pem\n\
         ssl_options.keyfile = {{dir}}/server.pem\nssl_options.verify = verify_none\nssl_options.fail_if_no_peer_cert = false",
        Provider::chosen().listen_address()
    );
    let members = [&mongo];
    let (_rabbit, ()) =
        tokio::join!(Rabbit::start_with(&settings, files, vec![port]), Mongo::initiate(&members));

    site.use_services(
        mongo.uri_through(mongo.port),
        format!("amqps://guest:guest@localhost:{port}"),
    );
    let mut node = site.configure("broker.ca_file = 'ca.pem'").node().await;
    assert_eq!(node.store(app("a")).await["seq"], 1);
    node.wait_for_stat("/outboxLag", 0).await;
    node.stop().await;

    site.configure("broker.ca_file = 'other.pem'")
        .run(&[])
        .await
        .expect(78, &["certificate", "broker.ca_file"]);
    site.set("MONGO_URI", mongo.uri_through(mongo.port).replace(&ours, &theirs));
    site.configure("lifecycle.start_wait = '0s'")
        .run(&[])
        .await
        .expect(1, &["MongoDB", "certificate"]);
}
