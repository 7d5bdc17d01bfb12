#!/bin/sh
# Makes every fixture again. Needs OpenSSL 3.0 or 3.1, as later ones no longer write version 1.
set -eu
cd "$(dirname "$0")"
days=36500
pass=file:password.txt
echo 'correct horse' >password.txt

key() { name=$1 && shift && openssl genpkey -quiet -out "$name.key" -algorithm "$@"; }
leaf() {
    key "$@"
    openssl req -x509 -config /dev/null -key "$1.key" -subj "/CN=$1" -days $days -out "$1.crt" \
        -CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:client.global.nomad \
        -addext extendedKeyUsage=clientAuth,serverAuth
}
encrypt() { name=$1 && shift && openssl pkcs8 -topk8 -in p256.key -passout $pass -out "$name" "$@"; }
trust() { name=$1 && shift && openssl x509 -in ca.crt -trustout -out "ca-$name.crt" "$@"; }

key ca EC -pkeyopt ec_paramgen_curve:P-256
openssl req -x509 -config /dev/null -key ca.key -subj /CN=fixtures -days $days -out ca.crt \
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign,cRLSign

for bits in 1024 2048 3072 4096; do leaf rsa$bits RSA -pkeyopt rsa_keygen_bits:$bits; done
for bits in 224 256 384 521; do leaf p$bits EC -pkeyopt ec_paramgen_curve:P-$bits; done
leaf ed25519 ED25519
key rsa8192 RSA -pkeyopt rsa_keygen_bits:8192
openssl req -x509 -config /dev/null -key rsa8192.key -subj /CN=rsa8192 -days $days -out rsa8192.crt \
    -addext extendedKeyUsage=clientAuth
for name in rsa2048 rsa3072 rsa4096; do openssl pkey -in $name.key -traditional -out $name-pkcs1.key; done
for name in p256 p384 p521; do openssl pkey -in $name.key -traditional -out $name-sec1.key; done
{ openssl ecparam -name prime256v1 && cat p256-sec1.key; } >p256-parameters.key
openssl ec -in p256.key -no_public -out p256-no-public.key

encrypt p256-aes128.key -v2 aes-128-cbc
encrypt p256-aes256.key -v2 aes-256-cbc
encrypt p256-sha1.key -v2 aes-256-cbc -v2prf hmacWithSHA1
encrypt p256-des3.key -v2 des3
encrypt p256-scrypt.key -scrypt -scrypt_N 1024 -scrypt_r 8 -scrypt_p 1
encrypt p256-encrypted.der -v2 aes-256-cbc -outform DER
encrypt p256-pbes1.key -v1 PBE-SHA1-3DES
openssl ec -in p256.key -aes256 -passout $pass -out p256-legacy.key

for name in ca p256; do openssl x509 -in $name.crt -outform DER -out $name-crt.der; done
for name in p256 ed25519; do openssl pkcs8 -topk8 -nocrypt -in $name.key -outform DER -out $name-pkcs8.der; done
openssl ec -in p256.key -outform DER -out p256-sec1.der
openssl rsa -in rsa2048.key -traditional -outform DER -out rsa2048-pkcs1.der

openssl pkcs12 -export -in p256.crt -inkey p256.key -passout $pass -out p256.p12
openssl pkcs12 -in p256.p12 -passin $pass -nodes -out p256-from-p12.pem
openssl crl2pkcs7 -nocrl -certfile p256.crt -out p256.p7b
openssl crl2pkcs7 -nocrl -certfile p256.crt -outform DER -out p256-p7b.der
openssl pkcs12 -export -legacy -in p256.crt -inkey p256.key -passout $pass -out p256-legacy.p12
openssl pkcs12 -export -iter 1000001 -in p256.crt -inkey p256.key -passout $pass -out p256-costly.p12
openssl pkcs12 -export -nokeys -in ca.crt -passout pass: -out ca.p12
openssl crl2pkcs7 -nocrl -certfile ca.crt -out ca.p7b
openssl pkey -in p256.key -pubout -out p256.pub
openssl req -new -config /dev/null -key p256.key -subj /CN=p256 -out p256.csr
openssl x509 -req -in p256.csr -CA ca.crt -CAkey ca.key -days $days -out p256-v1.crt

trust alias -setalias fixtures
trust for-servers -addtrust serverAuth
trust for-any -addtrust anyExtendedKeyUsage
trust for-clients -addtrust clientAuth
trust for-email -addtrust emailProtection
trust not-servers -addreject serverAuth
trust not-any -addtrust serverAuth -addreject anyExtendedKeyUsage
rm ca.key
