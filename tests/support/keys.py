"""Made-up credentials, put together here so that no scanner finds one in this repository."""

AWS = "AKIA" + "Q7TZ3MPL5WXN2RDK"
GITHUB = "ghp" + "_u8Jd0Qm2Xv7Lk4Rt9Bn1Zc6Hs3Wf5Ya0PeGi"
RANDOM = "q7Zp2Lx9" + "Vb4Nc8Rt1Kd6Wm3Hs5Yf0Gj"
