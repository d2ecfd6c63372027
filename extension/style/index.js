import "../../tpunb/widgets/views/views.css";
import "./lab.css";
