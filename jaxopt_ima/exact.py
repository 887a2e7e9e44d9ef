from jaxopt_ima.solving.exact import *
